"""model.json: what a prepared model was made from, and the description of its other files."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from foveal.formats import PREPARED
from foveal.host.digest import digest
from foveal.host.tensorfile import DamagedFileError
from foveal.loading.gguf.source import GgufSource
from foveal.loading.source import Source, SourceState

MANIFEST = "model.json"

# Another release of any of these may prepare something else from the same files.
_PACKAGES = ("foveal", "transformers", "tokenizers", "mistral-common")


@dataclass(frozen=True)
class Origin:
    """Everything that decides a prepared model's contents."""

    name: str  # As the user gave it. Only for listing: many names lead to one folder.
    weights: str
    root: str  # Of its `Source` or `GgufSource`.
    details: dict[str, Any]  # The other fields of that source.
    state: SourceState | None
    versions: dict[str, str]

    @classmethod
    def of(cls, name: str, weights: str) -> "Origin":
        source = _source_of(name)
        details = asdict(source)
        return cls(name, weights, str(details.pop("root")), details, source.state(), _versions())

    def now(self) -> "Origin":
        """The origin that the same model would have if it were prepared now."""
        return replace(self, state=self.source().state(), versions=_versions())

    def is_same_version(self, other: "Origin") -> bool:
        """Whether the two are equal, but for files that a download has added to a Hub commit."""
        if self.details.get("is_hub") and self.state and other.state:
            return bool(self.state["folder"] == other.state["folder"])
        return self == other

    def is_of(self, name: str) -> bool:
        """Whether `name` is the one that was given, or leads to the same files."""
        return name == self.name or _source_of(name) == self.source()

    def source(self) -> Source | GgufSource:
        kind = Source if "is_hub" in self.details else GgufSource
        return kind(root=Path(self.root), **self.details)

    @property
    def folder_name(self) -> str:
        """Any change of the origin gives another folder, so an outdated one is never opened."""
        return digest(asdict(self) | {"name": None})


def _source_of(name: str) -> Source | GgufSource:
    return GgufSource.of(name) or Source.of(name)


def write_manifest(folder: Path, origin: Origin, fields: dict[str, Any]) -> None:
    contents = {"origin": asdict(origin), **fields}
    header = {"format": PREPARED.name, "version": PREPARED.version, "checksum": digest(contents)}
    (folder / MANIFEST).write_text(json.dumps({**header, "contents": contents}), "ascii")


def read_manifest(folder: Path) -> tuple[Origin, dict[str, Any]]:
    """Raises `DamagedFileError` or `OSError`."""
    text = (folder / MANIFEST).read_bytes()
    with suppress(ValueError, LookupError, TypeError):
        manifest = json.loads(text)
        contents = manifest["contents"]
        found = manifest["format"], manifest["version"], manifest["checksum"]
        if found == (PREPARED.name, PREPARED.version, digest(contents)):
            return Origin(**contents.pop("origin")), contents
    raise DamagedFileError(folder / MANIFEST, "it fails its checksum")


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
