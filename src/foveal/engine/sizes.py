"""Sizes as people write them."""

import re

from foveal.errors import FovealError

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def parse_size(label: str, text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)B?", text.strip().upper())
    if not match:
        raise FovealError(f"{label} takes a size such as 500MB or 20GB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])
