"""Finds a checkpoint's files on this machine, with no network, and tells when they change."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants  # Only constants: the client is slow to import.

from foveal.errors import FovealError

# What transformers may read, and not the logs, notes and results that may lie beside it.
_MODEL_FILES = re.compile(
    r".*\.(safetensors|bin|jinja|tiktoken|spm|codes|bpe|tokenizer|model(\.v\w+)?)"
    r"|.*(config|index|token|tekken|template|vocab).*\.json|(vocab|merges)\.\w+"
)
_UNSHARDED = re.compile(r"model(\.\w+)?\.safetensors|pytorch_model\.bin")
_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")
_VOCABULARY = re.compile(r"(tokenizer|tekken)\.json|merges\.txt|.*\.(model|tiktoken)")
# transformers goes on without these, but with other tokens, prompts or sampling.
_OPTIONAL_FILES = {"generation_config.json", "chat_template.jinja", "tokenizer.json"}

# As JSON: the files' folder, and each file's size, times and inode. Any write changes the ctime.
SourceState = dict[str, Any]


class NoRoomError(FovealError):
    """The machine's memory or disk is too small for a model."""


def is_model_file(name: str) -> bool:
    return _MODEL_FILES.fullmatch(name) is not None


def changed_error(name: str) -> FovealError:
    return FovealError(f"the files of {name} changed while it was opening; start again")


@dataclass(frozen=True)
class Source:
    """Where a model's files are, or will be once they are downloaded."""

    root: Path  # The model's folder, or its repository in the Hub's cache.
    is_hub: bool

    @classmethod
    def of(cls, name: str) -> "Source":
        if os.path.isdir(name):  # noqa: PTH112 (never raises)
            return cls(Path(name).resolve(), is_hub=False)
        repository = "--".join(["models", *name.split("/")])
        return cls(Path(constants.HF_HUB_CACHE, repository).absolute(), is_hub=True)

    def folder(self) -> Path | None:
        """The folder of the files. For the Hub, that of the commit which was last downloaded."""
        if not self.is_hub:
            return self.root
        try:
            return self.root / "snapshots" / (self.root / "refs" / "main").read_text().strip()
        except (OSError, ValueError):
            return None

    def state(self) -> SourceState | None:
        """Equal states mean equal files. None if the files cannot be listed."""
        if (folder := self.folder()) is None:
            return None
        try:
            files = {name: file_stamp(folder / name) for name in sorted(_model_files(folder))}
        except (OSError, ValueError):
            return None
        return {"folder": str(folder), "files": files}

    def downloaded_folder(self) -> Path | None:
        """The Hub's snapshot, unless a download may still add to what transformers loads."""
        if not self.is_hub or (state := self.state()) is None:
            return None
        folder = Path(state["folder"])
        present = {name for name, stamp in state["files"].items() if stamp}
        indexes = [_shards(folder / name) for name in present if _INDEX.fullmatch(name)]
        has_shards = any(shards and shards <= present for shards in indexes)
        has_weights = has_shards or any(map(_UNSHARDED.fullmatch, present))
        has_vocabulary = any(map(_VOCABULARY.fullmatch, present))
        has_settings = not present.isdisjoint(["tokenizer_config.json", "tekken.json"])
        is_whole = "config.json" in present and has_weights and has_vocabulary and has_settings
        return folder if is_whole and not self._may_lack_optional(folder, present) else None

    def _may_lack_optional(self, snapshot: Path, present: set[str]) -> bool:
        """Whether an optional file is missing here, and not known to be missing on the Hub too.

        The Hub's client records a commit's list of files, or each request that found no file.
        """
        missing, commit = _OPTIONAL_FILES - present, snapshot.name
        if not missing:
            return False
        listed = _json_field(self.root / "trees" / f"{commit}.json", "files")
        if isinstance(listed, dict):
            return not missing.isdisjoint(listed)
        if "tekken.json" in present:  # It stands in for both.
            missing -= {"chat_template.jinja", "tokenizer.json"}
        if _json_field(snapshot / "tokenizer_config.json", "chat_template"):
            missing -= {"chat_template.jinja"}
        return not all((self.root / ".no_exist" / commit / name).exists() for name in missing)


def _model_files(folder: Path) -> set[str]:
    """Paths relative to `folder`. An index or the configuration may name weights in any folder."""
    names = {path.name for path in folder.iterdir() if is_model_file(path.name)}
    names |= {str(x.relative_to(folder)) for x in folder.glob("additional_chat_templates/*")}
    if named := _json_field(folder / "config.json", "transformers_weights"):
        names.add(str(named))
    return names.union(*(_shards(folder / name) for name in names if _INDEX.fullmatch(name)))


def _shards(index: Path) -> set[str]:
    weight_map = _json_field(index, "weight_map")
    return set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()


def _json_field(path: Path, key: str) -> Any:
    """None for a missing or broken file, which transformers will report when it loads."""
    try:
        return json.loads(path.read_bytes()).get(key) if path.is_file() else None
    except (OSError, ValueError, AttributeError):
        return None


def file_stamp(path: Path) -> list[int] | None:
    """Follows links. None for a missing file or a broken link."""
    try:
        info = path.stat()
    except OSError:
        return None
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino]
