"""Lists and deletes the language models in the Hub's cache."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    HFCacheInfo,
    constants,
    scan_cache_dir,
)

from foveal.loading.gguf.names import model_names, part_names
from foveal.loading.hub import receipts
from foveal.loading.source import Source

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True)
class Download:
    """A repository's checkpoint, in all its revisions, or one of its GGUF models."""

    repository: CachedRepoInfo
    files: frozenset[CachedFileInfo]
    gguf: str | None  # The first file's path in the repository.
    cache: HFCacheInfo

    @property
    def name(self) -> str:
        return self.repository.repo_id + (f":{self.gguf}" if self.gguf else "")

    @property
    def bytes(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    @property
    def is_ours(self) -> bool:
        """Only if every file is: one that another program fetched shows that it uses the model."""
        # Foveal's own download leaves no such part, unless it is killed.
        is_fetching = any(self.repository.repo_path.glob("blobs/*.incomplete"))
        return not is_fetching and all(receipts.is_ours(file.file_path) for file in self.files)

    @property
    def is_language_model(self) -> bool:
        if self.gguf:
            return True
        try:
            folder = Source(self.repository.repo_path, is_hub=True).folder()
            config = json.loads((folder / "config.json").read_bytes()) if folder else {}
            return any(str(x).endswith(_LANGUAGE_MODELS) for x in config["architectures"])
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def delete(self) -> int:
        """Returns the bytes freed. A blob stays while any other cached file links to it."""
        revisions = self.repository.revisions
        if self.files == {file for revision in revisions for file in revision.files}:
            # A fork has the same commits, and the Hub's client would delete whichever came first.
            alone = replace(self.cache, repos=frozenset([self.repository]))
            plan = alone.delete_revisions(*(revision.commit_hash for revision in revisions))
        else:
            plan = self.cache.delete_files(*self.files)
        plan.execute()
        if left := [file.file_path for file in self.files if file.file_path.exists()]:
            raise PermissionError(f"cannot delete {left[0]}")  # The client only logs that.
        receipts.forget(file.file_path for file in self.files)
        return plan.expected_freed_size


def downloads() -> Iterator[Download]:
    """Of every model's repository, whatever kind of model it holds."""
    if not Path(constants.HF_HUB_CACHE).is_dir():
        return
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    for repository in sorted(cache.repos, key=lambda repository: repository.repo_id):
        if repository.repo_type != "model":
            continue
        names = {
            file: file.file_path.relative_to(revision.snapshot_path).as_posix()
            for revision in repository.revisions
            for file in revision.files
        }
        for first in model_names(names.values()):
            parts = frozenset(file for file, name in names.items() if name in part_names(first))
            yield Download(repository, parts, first, cache)
        if rest := frozenset(x for x, name in names.items() if not name.lower().endswith(".gguf")):
            yield Download(repository, rest, None, cache)
