"""The file that holds a model's packed experts. It is read, never mapped, so faults are errors."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from foveal.host.rowfiles import RowFile, keeping
from foveal.ops.native import lib
from foveal.ops.packed import ExpertLayout
from foveal.ops.tensorfile import checksum


@dataclass(frozen=True)
class FiledExperts:
    """One layer's experts, in order from `offset` on."""

    file: RowFile
    offset: int
    layout: ExpertLayout
    checksum: str  # Of the tensor that they were written from.

    def read(self, addresses: dict[int, int], threads: int) -> None:
        """Reads experts, by number, to addresses with room for one each."""
        size = self.layout.expert_bytes
        spans = [(self.offset + number * size, address) for number, address in addresses.items()]
        lib.read_experts(self.file.handle, spans, size, threads)

    def copy(self, number: int) -> Tensor:
        """uint8 [expert_bytes]"""
        packed = torch.empty(self.layout.expert_bytes, dtype=torch.uint8, device="cpu")
        self.read({number: packed.data_ptr()}, torch.get_num_threads())
        return packed


class ExpertWriter:
    """Fills a file without a name, which goes when the last of its `FiledExperts` does."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        self._file = RowFile.temporary(folder, "the experts")

    def add(self, packed: Tensor, layout: ExpertLayout) -> FiledExperts:
        """packed: uint8 [experts, expert_bytes]"""
        offset, left = self._size, packed.view(-1).numpy().data
        with keeping("the experts", self._folder):
            os.lseek(self._file.descriptor, offset, os.SEEK_SET)  # Reads move it on Windows.
            while left:
                written = os.write(self._file.descriptor, left[: 1 << 30])
                self._size, left = self._size + written, left[written:]
        return FiledExperts(self._file, offset, layout, checksum(packed))
