"""A tensor of a model's weights, in a format that the kernels read."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foveal.errors import FovealError
from foveal.host.memory import allocate
from foveal.host.native import lib

# By name: three float types, our own two, and the block formats, named after GGUF's types.
FORMATS: dict[str, lib.Format] = dict(lib.Format.__members__)
FLOAT_FORMATS = ("float32", "float16", "bfloat16")
ROUNDED_FORMATS = ("rot8", "int8")  # Any matrix rounds to these, with no calibration.


def block_size(format: str) -> tuple[int, int]:
    """The weights in one block of a row, and its bytes. A float is a block by itself."""
    if format not in FORMATS:
        raise FovealError(f"there is no {format!r} weight format; there are {', '.join(FORMATS)}")
    return lib.block_size(FORMATS[format])


def packed_bytes(format: str, shape: tuple[int, ...]) -> int:
    """The size of a weight. All formats but the float ones pad the outputs to a multiple of 32."""
    channels, size = block_size(format)
    if not all(isinstance(length, int) and 0 < length < 2**31 for length in shape):
        raise FovealError(f"a weight cannot have the shape {list(shape)}")
    if format == "float32":
        return size * math.prod(shape)
    if len(shape) != 2:
        raise FovealError(f"there is no {format!r} format for a {list(shape)} weight")
    if format not in ROUNDED_FORMATS and shape[1] % channels:
        raise FovealError(f"{format} takes rows of a multiple of {channels}, not of {shape[1]}")
    return lib.matrix_bytes(FORMATS[format], *shape)


@dataclass(frozen=True, eq=False)
class Weight:
    """Tied weights are one object. Making one reads none of its data.

    format: one of `FORMATS`, laid out as native/weights.h says. All but float32 are for matrices.
    shape: of the tensor that it stands for; [outputs, inputs] for a matrix
    data: contiguous float32, or uint8 in any other format. It may be read-only, and mapped from a
        file.
    """

    format: str
    shape: tuple[int, ...]
    data: NDArray[Any]

    def __post_init__(self) -> None:
        shape, data = self.shape, self.data
        dtype = _dtype_of(self.format)
        size = packed_bytes(self.format, shape) // dtype.itemsize
        if data.dtype != dtype or data.size != size:
            raise FovealError(
                f"a {list(shape)} weight in {self.format} takes {size:,} of {dtype}, "
                f"not {data.size:,} of {data.dtype}"
            )
        if not data.flags.c_contiguous or self.address % 4:
            raise FovealError("a weight's data must be contiguous, and aligned to 4 bytes")

    @classmethod
    def from_blocks(
        cls,
        format: str,
        shape: tuple[int, int],
        blocks: NDArray[np.uint8],
        out: NDArray[np.uint8] | None = None,
    ) -> Self:
        """Copies a matrix from GGUF's layout into the kernels', without rounding it.

        blocks: uint8 [outputs, the bytes of a row]
        out: uint8 [packed_bytes(format, shape)] to hold the weight, in place of new memory
        """
        size = packed_bytes(format, shape)
        if format in ROUNDED_FORMATS or len(shape) != 2:
            raise FovealError(f"a {list(shape)} weight in {format} is not made of GGUF's blocks")
        channels, block_bytes = block_size(format)
        expected = shape[0], shape[1] // channels * block_bytes
        if blocks.dtype != np.uint8 or blocks.shape != expected:
            raise FovealError(
                f"a {list(shape)} matrix in {format} has {list(expected)} bytes of blocks, "
                f"not {list(blocks.shape)} of {blocks.dtype}"
            )
        if out is None:
            out = allocate((size,), "uint8")
        elif out.dtype != np.uint8 or out.shape != (size,) or not out.flags.carray:
            raise FovealError(f"`out` must be {size:,} contiguous bytes that can be written")
        weight = cls(
            format, shape, out.view(np.float32).reshape(shape) if format == "float32" else out
        )
        if format in FLOAT_FORMATS:
            out.reshape(expected)[:] = blocks
        else:
            blocks = np.ascontiguousarray(blocks)
            lib.repack(FORMATS[format], blocks.ctypes.data, *shape, weight.address)
        return weight

    @property
    def address(self) -> int:
        return self.data.ctypes.data

    def matrix(self, bias: int = 0) -> lib.Matrix:
        """The kernels' view, with the address of any bias. The weight must outlive it."""
        if len(self.shape) != 2:
            raise FovealError(f"a {list(self.shape)} weight is not a matrix")
        return lib.Matrix(self.address, bias, self.shape[0], self.shape[1], FORMATS[self.format])

    def rows(self, numbers: ArrayLike | None = None) -> NDArray[np.float32]:
        """The given rows of a matrix, or all, as float32 [..., inputs]."""
        matrix = self.matrix()
        outputs, inputs = self.shape
        rows = np.arange(outputs) if numbers is None else np.array(numbers, np.int64, order="C")
        if rows.size and not 0 <= rows.min() <= rows.max() < outputs:
            raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among the {outputs}")
        out = np.empty((*rows.shape, inputs), np.float32)
        lib.unpack(matrix, rows.ctypes.data, rows.size, out.ctypes.data)
        return out


def _dtype_of(format: str) -> np.dtype[Any]:
    return np.dtype(np.float32 if format == "float32" else np.uint8)
