"""The memory behind an index. native/layout.h gives the layout of its bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.ops.memory import allocate
from foveal.ops.native import lib

BLOCK = lib.BLOCK
DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # In the order of the C++ enum.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass(frozen=True)
class Shape:
    batch: int
    kv_heads: int
    head_dim: int

    @property
    def width(self) -> int:
        """The head size, padded as the kernels need it."""
        return -(-self.head_dim // lib.WIDTH_UNIT) * lib.WIDTH_UNIT


class Storage:
    """Room for a fixed number of blocks. Blocks come first, so spare room is never touched.

    rows: [blocks, batch, kv_heads, 2, BLOCK, width], the exact keys and values.
    codes: uint8 [blocks, batch, kv_heads, record bytes], valid for finished blocks.
    """

    def __init__(self, shape: Shape, dtype: torch.dtype, blocks: int) -> None:
        self.shape, self.dtype, self.blocks = shape, dtype, blocks
        outer = (blocks, shape.batch, shape.kv_heads)
        self.rows = allocate((*outer, 2, BLOCK, shape.width), dtype)
        self.codes = allocate((*outer, lib.record_bytes(shape.width)), torch.uint8)
        offsets = torch.arange(blocks, device="cpu") * (self.rows.stride(0) * dtype.itemsize)
        self._pages = offsets + self.rows.data_ptr()
        self.handle = lib.Index(
            self._pages.data_ptr(),
            self.codes.data_ptr(),
            DTYPES.index(dtype),
            shape.batch,
            shape.kv_heads,
            shape.head_dim,
            shape.width,
        )

    def copy(self, length: int, *, blocks: int, dtype: torch.dtype) -> "Storage":
        """The first `length` tokens in new room, of the same type or a wider one."""
        other = Storage(self.shape, dtype, blocks)
        other.rows[: blocks_for(length)] = self.rows[: blocks_for(length)]
        other.codes[: length // BLOCK] = self.codes[: length // BLOCK]
        return other

    def gather(self, start: int, stop: int, part: int) -> Tensor:
        """A copy of the keys (part 0) or values (1), [batch, kv_heads, stop - start, head_dim]."""
        first, skipped = divmod(start, BLOCK)
        rows = self.rows[first : blocks_for(stop), :, :, part, :, : self.shape.head_dim]
        joined = rows.permute(1, 2, 0, 3, 4).clone(memory_format=torch.contiguous_format)
        return joined.flatten(2, 3)[:, :, skipped : skipped + stop - start]
