"""Sizes as people write them, and where files are kept."""

import os
import re
from pathlib import Path

from platformdirs import user_cache_path

from foveal.errors import FovealError

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def parse_size(label: str, text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)B?", text.strip().upper())
    if not match:
        raise FovealError(f"{label} takes a size such as 500MB or 20GB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def memory_size(memory: int | str | None, label: str = "memory") -> int | None:
    """A `memory` argument, in bytes."""
    if isinstance(memory, str):
        return parse_size(label, memory)
    if memory is not None and (type(memory) is not int or memory < 0):
        raise FovealError(f"{label} takes bytes, or a size such as '500MB', not {memory!r}")
    return memory


def cache_root(root: str | os.PathLike[str] | None = None) -> Path:
    root = root or os.environ.get("FOVEAL_CACHE_DIR") or user_cache_path("foveal", False)
    return Path(os.path.expanduser(root)).absolute()  # noqa: PTH111 (never raises)
