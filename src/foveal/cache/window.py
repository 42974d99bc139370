"""The cache of a layer that attends only to the latest tokens, and perhaps the first."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from foveal.cache.layer import CacheLayer
from foveal.host.dtypes import Array
from foveal.host.layout import Shape, blocks_for
from foveal.host.native import lib
from foveal.host.tensorfile import TensorFile
from foveal.host.window import HostWindow

_PASS_TOKENS = 512  # The most that the engine adds in one pass.


@dataclass(frozen=True)
class WindowSpec:
    num_kv_heads: int
    head_dim: int
    window: int
    dtype: str = "float16"
    first_tokens: int = 0

    @property
    def shape(self) -> Shape:
        return Shape(1, self.num_kv_heads, self.head_dim)

    def new_layer(self) -> "WindowLayer":
        return WindowLayer(HostWindow(self.shape, self.window, self.dtype, self.first_tokens))

    def nbytes(self, tokens: int, snapshots: int) -> int:
        window = blocks_for(self.window - 1) + 1  # It need not start at a block.
        others = blocks_for(self.first_tokens) + blocks_for(_PASS_TOKENS)
        pages = min(blocks_for(tokens), (1 + snapshots) * window + others)
        return pages * self.shape.page_bytes(self.dtype)


class WindowLayer(CacheLayer):
    """Can go back to a kept length, and to any in its latest pass."""

    forgets = True

    def __init__(self, rows: HostWindow) -> None:
        self._rows = rows
        self._began_as_float16 = rows.dtype == "float16"

    @property
    def handle(self) -> lib.Index:
        handle = self._rows.handle
        handle.rounds_to_float16 = self._began_as_float16
        return handle

    @property
    def capacity(self) -> float:
        return self._rows.capacity

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def advance_to(self, length: int) -> None:
        self._rows.length = length

    def open(self, stop: int, is_tentative: bool) -> None:
        self._rows.reserve(stop)

    def widen(self) -> None:
        self._rows.widen()

    def keep(self, lengths: Collection[int]) -> None:
        self._rows.kept = lengths

    def reachable(self, length: int) -> int:
        return self._rows.reachable(length)

    def truncate(self, length: int) -> None:
        self._rows.truncate(length)

    def borrow(self, other: Self, length: int, room: int, shared: int) -> None:
        self._rows.copy_from(other._rows, length)

    def export(self, start: int, stop: int) -> dict[str, Array]:
        rows = self._rows
        parts = {"keys": rows.gather(start, 0), "values": rows.gather(start, 1)}
        if start < rows.first_tokens:
            parts["first_keys"] = rows.gather_first(start, 0)
            parts["first_values"] = rows.gather_first(start, 1)
        return parts

    def restore(self, file: TensorFile, prefix: str, stop: int) -> None:
        if self._rows.length < self._rows.first_tokens:
            first = file[f"{prefix}first_keys"], file[f"{prefix}first_values"]
            self._rows.extend_first(*first, stop)
        self._rows.extend(file[f"{prefix}keys"], file[f"{prefix}values"], stop)
