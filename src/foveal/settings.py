"""Settings that every layer shares: the threshold, sizes as people write them, and the folder."""

import os
import re
from numbers import Real
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from foveal.errors import FovealError

DEFAULT_THRESHOLD = 0.01
MAX_SAMPLES = 64  # Of best-of-n, whose judgements grow with the square.
WeightChoice = Literal["rot8", "int8", "int4", "float32"]
DEFAULT_WEIGHTS: WeightChoice = "rot8"
ReadMode = Literal["auto", "whole", "passages", "parts"]
# humanfriendly reads only a unit's first letter, so alone it would take "5 tokens" for 5 TB.
_SIZE = r"(?ai)\d{1,18}(\.\d+)? *([KMGT](i?B)?|B)?"


def check_threshold(threshold: float) -> None:
    if not isinstance(threshold, (float, Real)) or not 0 <= threshold <= 1:
        raise FovealError(f"threshold is a softmax weight from 0 to 1, not {threshold!r}")


def parse_size(label: str, text: str) -> int:
    """Returns the bytes in a size such as "500MB" or "2GiB". `label` names it in the error."""
    import humanfriendly  # Not at the top: most runs give no size.

    if not re.fullmatch(_SIZE, text.strip()):
        raise FovealError(f"{label} takes a size such as 500MB or 20GB, not {text!r}")
    return int(humanfriendly.parse_size(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size: int) -> str:
    """For people, in the decimal units that `parse_size` reads."""
    if size >= 999_500_000:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 10**7 else f"{size / 1e6:.1f} MB"


def memory_size(memory: int | str | None, label: str = "memory") -> int | None:
    """Converts a `memory` argument, which is bytes, a size or None, to bytes or None."""
    if isinstance(memory, str):
        return parse_size(label, memory)
    if memory is not None and (type(memory) is not int or memory < 0):
        raise FovealError(f"{label} takes bytes, or a size such as '500MB', not {memory!r}")
    return memory


def cache_root(root: str | os.PathLike[str] | None = None) -> Path:
    """Foveal's folder: `root`, else `FOVEAL_CACHE_DIR`, else the system's place for caches."""
    root = root or os.environ.get("FOVEAL_CACHE_DIR") or user_cache_path("foveal", False)
    return Path(os.path.expanduser(root)).absolute()  # noqa: PTH111 (never raises)
