"""Comparing and cutting lists of token ids."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Packed = NDArray[np.int32]  # For texts that are compared often, which is slow in a list.

CHUNK_TOKENS = 512  # The most that one span of a prompt has, and one segment of the prefix store.
_STRIDE = 1024  # Comparing slices is many times quicker than comparing tokens in a loop.


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many tokens two texts share at their start."""
    length, start = min(len(a), len(b)), 0
    while start < length and a[start : start + _STRIDE] == b[start : start + _STRIDE]:
        start += _STRIDE
    return next((i for i in range(start, length) if a[i] != b[i]), length)


def packed(ids: Sequence[int]) -> Packed:
    return np.array(ids, np.int32)


def common_packed_prefix(a: Packed, b: Packed) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def shareable(length: int, lender_tokens: int, long_rope_from: int | None) -> int:
    """How many of `length` lent tokens stay in the memory of a lender, and are not copied.

    Sharing keeps all of the lender in memory, which a small part of it does not repay. Nor may the
    lender start over, as under LongRoPE it does on turning long. Sharing ends where a stored
    segment is likely to begin, so that the store can go on from there.
    """
    if 2 * length < lender_tokens or length < (long_rope_from or 0):
        return 0
    return length // CHUNK_TOKENS * CHUNK_TOKENS
