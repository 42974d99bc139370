"""The cache of a layer that has a window, and a state for the tokens that have left it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from foveal.cache.layer import CacheLayer
from foveal.cache.recurrent import RecurrentLayer, RecurrentSpec
from foveal.cache.window import WindowLayer, WindowSpec
from foveal.host.dtypes import Array
from foveal.host.native import lib
from foveal.host.tensorfile import TensorFile


@dataclass(frozen=True)
class PairedSpec:
    window: WindowSpec
    state: RecurrentSpec

    def new_layer(self) -> "PairedLayer":
        return PairedLayer(self.window.new_layer(), self.state.new_layer())

    def nbytes(self, tokens: int, snapshots: int) -> int:
        return self.window.nbytes(tokens, snapshots) + self.state.nbytes(tokens, snapshots)


class PairedLayer(CacheLayer):
    """Can go back to a length that both parts can."""

    forgets = True

    def __init__(self, window: WindowLayer, state: RecurrentLayer) -> None:
        self._window, self._state = self._parts = window, state

    @property
    def handle(self) -> tuple[lib.Index, lib.RecurrentState]:
        return self._window.handle, self._state.handle

    @property
    def capacity(self) -> float:
        return self._window.capacity

    @property
    def nbytes(self) -> int:
        return self._window.nbytes + self._state.nbytes

    def advance_to(self, length: int) -> None:
        for part in self._parts:
            part.advance_to(length)

    def open(self, stop: int, is_tentative: bool) -> None:
        for part in self._parts:
            part.open(stop, is_tentative)

    def mark_torn(self) -> None:
        self._state.mark_torn()

    def widen(self) -> None:
        self._window.widen()

    def keep(self, lengths: Collection[int]) -> None:
        for part in self._parts:
            part.keep(lengths)

    def reachable(self, length: int) -> int:
        while (shortest := min(part.reachable(length) for part in self._parts)) < length:
            length = shortest
        return length

    def truncate(self, length: int) -> None:
        for part in self._parts:
            part.truncate(length)

    def borrow(self, other: Self, length: int, room: int, shared: int) -> None:
        self._window.borrow(other._window, length, room, shared)
        self._state.borrow(other._state, length, room, shared)

    def export(self, start: int, stop: int) -> dict[str, Array]:
        return self._window.export(start, stop) | self._state.export(start, stop)

    def restore(self, file: TensorFile, prefix: str, stop: int) -> None:
        for part in self._parts:
            part.restore(file, prefix, stop)
