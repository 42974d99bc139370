"""Reads the stored tensors that make up one of a model's, as `Weight`s."""

from dataclasses import dataclass, field

import gguf
import numpy as np

from foveal.host.weights import Weight
from foveal.loading.gguf.changes import Array, Change
from foveal.loading.gguf.header import StoredTensor
from foveal.loading.gguf.support import format_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """Some rows of a stored tensor, or of each matrix in a stack."""

    tensor: StoredTensor
    shape: Shape  # Of the whole, with the axes of length 1 that files drop or add.
    rows: range
    axis: int = 0  # Of the rows.

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes * len(self.rows) // self.shape[self.axis]

    def read(self, as_floats: bool) -> Array:
        whole = self.tensor.read()
        if as_floats:
            whole = gguf.dequantize(whole, self.tensor.type).reshape(self.shape)
        else:
            whole = whole.reshape(*self.shape[:-1], -1)
        rows = slice(self.rows.start, self.rows.stop)
        return whole[:, rows] if self.axis else whole[rows]


@dataclass(frozen=True)
class Match:
    """One tensor of the model, or one of every expert in a layer."""

    parts: list[Part]  # Their rows follow one another.
    names: list[str]
    shape: Shape  # Of each named tensor.
    is_matrix: bool  # Otherwise it is such as a norm, a bias or a router, which run in float32.
    change: Change = field(default_factory=Change)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def read(self, dequantize: bool) -> dict[str, Weight]:
        kind, *others = {format_of(part.tensor) for part in self.parts}
        if dequantize or others or not self.is_matrix:  # Only float32 holds two types exactly.
            kind = "float32"
        parts = [part.read(kind == "float32") for part in self.parts]
        rows = self.change.apply(np.concatenate(parts) if len(parts) > 1 else parts[0])
        named = zip(self.names, rows if self.parts[0].axis else [rows], strict=True)
        if kind == "float32":
            return {name: Weight(kind, self.shape, np.ascontiguousarray(x)) for name, x in named}
        shape = self.shape[0], self.shape[1]
        return {name: Weight.from_blocks(kind, shape, x) for name, x in named}
