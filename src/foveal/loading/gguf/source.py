"""From a GGUF model's name to its files. Only `fetch` uses the network."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foveal.errors import FovealError
from foveal.loading.gguf.names import choose_file, part_names
from foveal.loading.gguf.ollama import blob_path, manifest_path
from foveal.loading.source import NoRoomError, Source, SourceState, file_stamp

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(.+)")
_OLLAMA_NAME = re.compile(r"ollama:(.*)|((?:\w[\w.-]*/){0,2}\w[\w.-]*:\w[\w.-]*)")
_MAX_DETAIL = 1000  # An error may quote a text of any length from the file.


@dataclass(frozen=True)
class GgufSource:
    kind: Literal["file", "hub", "ollama"]
    root: Path  # The first file, the repository in the Hub's cache, or Ollama's manifest.
    tag: str = ""  # Chooses among a repository's files.

    @classmethod
    def of(cls, name: str) -> "GgufSource | None":
        """None if `name` does not name a GGUF. A path that exists comes before any other sense."""
        if not os.path.exists(name):  # noqa: PTH110 (never raises)
            hub, ollama = _HUB_NAME.fullmatch(name), _OLLAMA_NAME.fullmatch(name)
            if ollama:
                manifest = manifest_path(ollama[2] or ollama[1])
                # Both write "owner/model:tag".
                if not hub or os.path.isfile(manifest):  # noqa: PTH113 (never raises)
                    return cls("ollama", manifest)
            if hub:
                return cls("hub", Source.of(hub[1]).root, hub[2])
        if not _is_gguf_path(name):
            return None
        # The file's own link is not followed: in the Hub's cache, that would lose the other parts.
        path = Path(name)
        return cls("file", path.parent.resolve() / part_names(path.name)[0])

    def paths(self) -> list[Path]:
        """The model's files, in order. Raises `FovealError` or `OSError` unless all are there."""
        if self.kind == "ollama":
            first = blob_path(self.root)
        elif self.kind == "hub":
            if (folder := Source(self.root, is_hub=True).folder()) is None:
                raise FovealError("it is not in the Hub's cache")
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            first = folder / choose_file(names, self.tag)
        else:
            first = self.root
        paths = [first.with_name(name) for name in part_names(first.name)]
        for path in paths:
            if not path.is_file():
                raise FovealError(f"there is no file {path}")
        return paths

    def state(self) -> SourceState | None:
        """Equal states mean equal files. None if a file is missing."""
        try:
            paths = self.paths()
        except (FovealError, OSError):
            return None
        return {"folder": str(paths[0].parent), "files": {x.name: file_stamp(x) for x in paths}}

    def fetch(self, name: str) -> list[Path]:
        """The files, after downloading those of a Hub model that the Hub's cache lacks."""
        with explained(name):
            if self.kind == "hub" and self.state() is None:
                self.download(name)
            return self.paths()

    def download(self, name: str) -> None:
        """Fetches what the Hub's cache lacks of the newest version."""
        from foveal.loading.hub.download import download, listed_files, missing_bytes  # Slow.
        from foveal.loading.room import check_gguf

        repository = "/".join(self.root.name.split("--")[1:])
        parts = part_names(choose_file(listed_files(repository), self.tag))
        missing = missing_bytes(repository, parts)
        check_gguf(name, sum(missing.values()))
        download(repository, missing)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns any failure in the block into a one-line `FovealError` that names the model."""
    try:
        yield
    except (MemoryError, NoRoomError):
        raise
    except Exception as error:  # The Hub, tokenizers and transformers share no base.
        detail = str(error)[:_MAX_DETAIL] or type(error).__name__
        raise FovealError(f"cannot open the model {name}: {' '.join(detail.split())}") from error


def _is_gguf_path(name: str) -> bool:
    if name.lower().endswith(".gguf"):
        return not os.path.isdir(name)  # noqa: PTH112 (never raises)
    try:
        if not Path(name).is_file():
            return False
        with Path(name).open("rb") as file:
            return file.read(4) == b"GGUF"
    except (OSError, ValueError):
        return False
