"""Open files that hold exact rows or experts, and are read a piece at a time."""

import errno
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal import system
from foveal.errors import FovealError
from foveal.host.dtypes import Array, bytes_of, itemsize
from foveal.host.memory import address, allocate
from foveal.host.native import lib

_SPARE_DESCRIPTORS = 64


@contextmanager
def keeping(contents: str, folder: Path) -> Iterator[None]:
    """Turns a failure to write `contents` in `folder` into an error that names the fix."""
    try:
        yield
    except OSError as error:
        fix = "set FOVEAL_CACHE_DIR to a folder on a disk with room for them"
        if error.errno == errno.EMFILE:
            fix = "keep fewer caches at once, or raise `ulimit -n`"
        message = f"cannot keep {contents} in {folder}: {error.strerror}; {fix}"
        raise lib.RowsError(message) from error


def read_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Fills flat byte buffers in order, and returns the bytes read. Threads may share the file."""
    if hasattr(os, "preadv"):
        return int(os.preadv(descriptor, buffers, offset))
    file, total = system.native_file(descriptor), 0
    for buffer in buffers:
        rest = np.frombuffer(buffer, np.uint8)
        while rest.size:
            count, error = lib.read_at(file, offset + total, rest.size, address(rest))
            if error:
                raise system.native_error(error)
            if not count:
                return total
            rest, total = rest[count:], total + count
    return total


class RowFile:
    """Owns a descriptor, which keeps the contents even if the file is removed or replaced."""

    def __init__(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, os.close, descriptor)
        if sys.platform == "linux":  # Reading ahead would fetch rows that nobody picked.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.descriptor, self.name = descriptor, name
        printable = name.encode(errors="backslashreplace").decode()
        self.handle = lib.RowFile(system.native_file(descriptor), printable)

    @classmethod
    def temporary(cls, folder: Path, contents: str) -> "RowFile":
        """A file without a name, which nobody else can open, and which goes with its process."""
        with keeping(contents, folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                return cls(os.dup(file.fileno()), f"the temporary file of {contents} in {folder}")

    @property
    def may_stay_open(self) -> bool:
        """False if the process is running out of descriptors."""
        return self.descriptor < system.descriptor_limit() - _SPARE_DESCRIPTORS


@dataclass(frozen=True)
class StoredRows:
    """Keys or values, [batch, num_kv_heads, tokens, head_dim], left unverified in their file."""

    file: RowFile
    dtype: str
    shape: tuple[int, ...]
    offset: int
    checksum: str  # Of the whole tensor.

    @property
    def row_bytes(self) -> int:
        return self.shape[3] * itemsize(self.dtype)

    @property
    def head_bytes(self) -> int:
        return self.shape[2] * self.row_bytes

    def read_from(self, start: int) -> Array:
        """Every head's rows from token `start` on."""
        batch, heads, tokens, dim = self.shape
        rows = allocate((batch * heads, tokens - start, dim), self.dtype)
        for number, head in enumerate(rows):
            self.read_into(head, number * tokens + start)
        return rows.reshape(batch, heads, tokens - start, dim)

    def read_into(self, out: Array, first: int) -> None:
        """Fills `out`, [rows, head_dim], from row `first` on, counting through all heads."""
        offset = self.offset + first * self.row_bytes
        if read_at(self.file.descriptor, [bytes_of(out)], offset) < out.nbytes:
            raise FovealError(f"cannot read {self.file.name}: it has been cut short")
