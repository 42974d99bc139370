"""gpt-oss's experts as its publisher stores them, which become the `mxfp4` format without loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.hf.packed.kinds import expert_biases, expert_layout
from foveal.hf.packed.modules import GatedExperts, PackedExperts
from foveal.host.memory import MappedFiles
from foveal.host.weights import Weight
from foveal.ops.arrays import allocate


class StoredExperts(GatedExperts):
    """Repacks an expert from the checkpoint's tensors each time that it is needed.

    It serves while a model loads, so that experts which go to a file are never all in memory.

    module: transformers' experts, of which only the biases need have values
    gate_up, down: the blocks, uint8 [experts, outputs, inputs / 32, 16], and their exponents,
        uint8 [experts, outputs, inputs / 32]. The rows of the gate and of the up take turns.
    """

    def __init__(
        self, module: Any, gate_up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]
    ) -> None:
        super().__init__(expert_layout(module, ["mxfp4"] * 3), expert_biases(module), "mxfp4")
        self._gate_up, self._down, self._files = gate_up, down, MappedFiles()

    def expert_bytes(self, number: int) -> Tensor:
        out = torch.empty(self.layout.expert_bytes, dtype=torch.uint8, device="cpu")
        self._repack(number, out)
        return out

    def in_memory(self, label: str) -> PackedExperts:
        room = allocate((self.layout.count, self.layout.expert_bytes), torch.uint8)
        for number, out in enumerate(room):
            self._repack(number, out)
        return PackedExperts(room, self.layout, self.biases, label).eval()

    def _repack(self, number: int, out: Tensor) -> None:
        gate_up, down = ([x[number] for x in pair] for pair in (self._gate_up, self._down))
        stored = [x[::2] for x in gate_up], [x[1::2] for x in gate_up], down
        for matrix, (blocks, exponents) in zip(self.layout.split(out), stored, strict=True):
            shape = matrix.outputs, matrix.inputs
            Weight.from_blocks("mxfp4", shape, _as_gguf(blocks, exponents), matrix.data.numpy())
        for x in (*gate_up, *down):
            self._files.release(x.data_ptr(), x.nbytes)


def _as_gguf(blocks: Tensor, exponents: Tensor) -> np.typing.NDArray[np.uint8]:
    """Byte j of a block holds weights 2j and 2j + 1 in the checkpoint, and j and j + 16 in GGUF."""
    halves = blocks.numpy().view(np.uint64)  # Each has 16 weights, in order from its low bits.
    first, last, nibbles = halves[..., 0], halves[..., 1], np.uint64(0x0F0F0F0F0F0F0F0F)
    even = first & nibbles | (last & nibbles) << 4
    odd = first >> 4 & nibbles | last & ~nibbles
    out = np.empty((*exponents.shape, 17), np.uint8)
    out[..., 0] = exponents.numpy()
    out[..., 1::2], out[..., 2::2] = (x[..., None].view(np.uint8) for x in (even, odd))
    return out.reshape(len(out), -1)
