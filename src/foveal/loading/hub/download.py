"""Downloads a model's files as one step, once it is known that the disk can hold them."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from foveal.errors import FovealError
from foveal.loading.hub.receipts import recording
from foveal.loading.room import check_disk
from foveal.loading.source import Source, is_model_file
from foveal.progress import BYTES, Step

# In the order in which transformers looks for them.
_WEIGHTS = (
    r"model\.safetensors",
    r"model(\.safetensors)?-\d+-of-\d+\.safetensors|model\.safetensors\.index\.json",
    r"pytorch_model\.bin",
    r"pytorch_model-\d+-of-\d+\.bin|pytorch_model\.bin\.index\.json",
)


class NotListedError(FovealError):
    """The Hub did not say which files a repository has."""


def listed_files(repository: str) -> list[str]:
    try:
        return HfApi().list_repo_files(repository)
    except Exception as error:  # The Hub's errors share no base.
        raise NotListedError(
            f"Hugging Face did not give the files of {repository}; check the name, the "
            f"connection and, if it is gated, your login"
        ) from error


def download_checkpoint(repository: str) -> None:
    download(repository, missing_bytes(repository, _checkpoint_files(listed_files(repository))))


def _checkpoint_files(names: Sequence[str]) -> list[str]:
    """Those that transformers loads. It fetches weights with unusual names by itself."""
    kinds = ([name for name in names if re.fullmatch(kind, name)] for kind in _WEIGHTS)
    weights = re.compile(r".*\.(safetensors|bin)(\.index.*)?")
    small = [x for x in names if "/" not in x and is_model_file(x) and not weights.fullmatch(x)]
    return small + next(filter(None, kinds), [])


def missing_bytes(repository: str, names: Sequence[str]) -> dict[str, int]:
    """For each file, what the Hub's cache lacks of its newest version."""
    found = [hf_hub_download(repository, name, dry_run=True) for name in names]
    return {file.filename: (file.file_size or 0) * file.will_download for file in found}


def download(repository: str, missing: dict[str, int]) -> None:
    """`missing` is as `missing_bytes` returns it."""
    root, total = Source.of(repository).root, sum(missing.values())
    check_disk(repository, total, root.parent)
    with Step(f"Downloading {repository}", total, BYTES) as step:
        for name, size in missing.items():
            done = step.done + size
            with recording(root, PurePosixPath(name).name.__eq__):
                hf_hub_download(repository, name, tqdm_class=_reporting_to(step, done))
            step.update(done)


def _reporting_to(step: Step, most: int) -> type[tqdm]:
    """The Hub's own bar, which also advances `step`, up to `most`."""
    start = step.done

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._reached = start + kwargs.get("initial", 0)  # A hidden bar does not count.

        def update(self, n: float | None = 1) -> Any:
            self._reached += int(n or 0)
            # A file may have two bars, of the bytes received and of those written.
            step.update(min(max(step.done, self._reached), most))
            return super().update(n)

    return Bar
