"""Getting memory from the operating system, and giving it back."""

import ctypes
import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import numpy as np

from foveal import system
from foveal.host.dtypes import Array, numpy_dtype

Key = TypeVar("Key")

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_MAPPED_FROM = 128 << 10  # malloc would keep larger buffers once they are outgrown.
_ALWAYS_HUGE_FROM = 8 * _HUGE_PAGE  # From here on, a half-used huge page wastes at most an eighth.
# Linux's numbers. A kernel without huge pages, or older than 5.14, refuses them harmlessly.
_DONTNEED, _HUGEPAGE, _NOHUGEPAGE, _POPULATE_WRITE = 4, 14, 15, 23

if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
    _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate(shape: Sequence[int], dtype: str, *, sparse: bool = False) -> Array:
    """An uninitialised array, aligned to 64 bytes, that costs memory only as it is written.

    A large one is on huge pages, which spare scattered reads their page-table walks. If only a
    beginning of it may ever be written, pass `sparse`, and call `use_huge_pages` on that beginning.
    """
    size = math.prod(shape) * numpy_dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _ALIGNMENT
    raw = (_from_heap if size < _MAPPED_FROM else _from_mapping)(size + alignment)
    start = -address(raw) % alignment
    data = raw[start : start + size]
    if size >= _HUGE_PAGE:
        if sparse:
            _advise(_NOHUGEPAGE, data[:_ALWAYS_HUGE_FROM])
        use_huge_pages(data[_ALWAYS_HUGE_FROM if sparse else 0 :])
    return data.view(numpy_dtype(dtype)).reshape(shape)


def allocate_pieces(sizes: Mapping[Key, int]) -> dict[Key, Array]:
    """uint8 arrays that are cut from one region, so that even small ones lie on huge pages."""
    region = allocate((sum(sizes.values()),), "uint8")
    starts = accumulate(sizes.values(), initial=0)
    return {key: region[at : at + sizes[key]] for key, at in zip(sizes, starts, strict=False)}


def resident(written: int) -> int:
    """The most memory that a `sparse` array takes once its first bytes have been written."""
    unit = mmap.PAGESIZE if written <= _ALWAYS_HUGE_FROM else _HUGE_PAGE
    return -(-written // unit) * unit


def address(array: Array) -> int:
    start: int = array.__array_interface__["data"][0]
    return start


def use_huge_pages(array: Array) -> None:
    """Asks for huge pages wherever one lies wholly in a contiguous array."""
    _advise(_HUGEPAGE, array, _HUGE_PAGE)


def populate(array: Array) -> None:
    """Gets a contiguous array's pages in one call, and leaves their contents alone.

    In a virtual machine that returns free memory to its host, getting it back is slower than
    filling it. So callers do this on several threads, before they read a file into the array.
    """
    _advise(_POPULATE_WRITE, array)


def discard(array: Array) -> None:
    """Gives back the pages of a contiguous array that will not be read again."""
    _advise(_DONTNEED, array)


def trim_heap() -> None:
    """Gives the heap's free pages back. glibc would keep those that lie between live blocks."""
    if sys.platform == "linux" and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def check_available(size: int) -> None:
    """Raises MemoryError unless so many bytes can be mapped, for code that would abort instead."""
    _from_mapping(size)


def _from_heap(size: int) -> Array:
    return np.empty(size, np.uint8)


def _from_mapping(size: int) -> Array:
    try:
        region = system.map_memory(size)
    except OSError as error:
        if not system.is_out_of_memory(error):
            raise
        raise MemoryError(f"cannot allocate {size / 1e6:,.1f} MB") from None
    return np.frombuffer(region, np.uint8)


def _advise(advice: int, array: Array, unit: int = mmap.PAGESIZE) -> None:
    _advise_span(advice, address(array), array.nbytes, unit)


def _advise_span(advice: int, start: int, size: int, unit: int = mmap.PAGESIZE) -> None:
    """Applies to the pages of `unit` bytes that lie wholly in the span."""
    first, stop = -(-start // unit) * unit, (start + size) // unit * unit
    if sys.platform == "linux" and stop > first:
        _libc.madvise(first, stop - first, advice)


class MappedFiles:
    """The files that this process has mapped, such as checkpoints. Only Linux lists them."""

    def __init__(self) -> None:
        maps = Path("/proc/self/maps")
        rows = [line.split() for line in maps.read_bytes().splitlines()] if maps.exists() else []
        spans = (row[0].split(b"-") for row in rows if row[4] != b"0")  # Those with an inode.
        self._spans = [(int(start, 16), int(end, 16)) for start, end in spans]

    def release(self, start: int, size: int) -> None:
        """Drops the pages of read-only memory if a file backs them. Reading brings them back."""
        if any(low <= start and start + size <= high for low, high in self._spans):
            _advise_span(_DONTNEED, start, size)
