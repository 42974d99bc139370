"""What a `LayeredCache` needs of each kind of layer."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, Self

from foveal.host.dtypes import Array
from foveal.host.native import lib
from foveal.host.tensorfile import TensorFile

Handle = lib.Index | lib.RecurrentState | tuple[lib.Index, lib.RecurrentState] | None


class CacheLayer:
    """One layer's state for one sequence. The C++ forward pass adds tokens through `handle`.

    As it stands, it is the cache of a layer that reads another's, and so holds nothing.
    """

    forgets = False  # Whether it drops its past, and so cannot go back to every length.

    @property
    def handle(self) -> Handle:
        """Valid from `open` until the layer is changed in any other way."""
        return None

    @property
    def capacity(self) -> float:
        """The length that it can reach through the present handle."""
        return math.inf

    @property
    def nbytes(self) -> int:
        return 0

    def advance_to(self, length: int) -> None:
        """Records that the forward pass has brought it to `length` tokens."""

    def open(self, stop: int, is_tentative: bool) -> None:
        """Readies it for a pass to `stop`. A tentative one makes each length in it reachable."""

    def mark_torn(self) -> None:
        """Records that a pass has stopped partway."""

    def reserve(self, length: int, spare: int) -> list[Array]:
        """Announces `length` tokens and `spare` more. Returns what `length` will fill."""
        return []

    def widen(self) -> None:
        """Changes to float32, after the forward pass has met a number that did not fit."""

    def keep(self, lengths: Collection[int]) -> None:
        """Keeps these lengths reachable. Each is the present one, or was among those last given."""

    def reachable(self, length: int) -> int:
        """The longest length that `truncate` takes, up to this one, which it has reached."""
        return length

    def truncate(self, length: int) -> None: ...

    def borrow(self, other: Self, length: int, room: int, shared: int) -> None:
        """As `LayeredCache.borrow`."""

    def export(self, start: int, stop: int) -> dict[str, Array]:
        """What takes the layer from `start` tokens to `stop`, named as in docs/caches.md."""
        return {}

    def restore(self, file: TensorFile, prefix: str, stop: int) -> None:
        """Adds an `export` that the file holds under `prefix`. Raises unless it ends at `stop`."""


class LayerSpec(Protocol):
    """The kind and the sizes of one layer's state."""

    def new_layer(self) -> CacheLayer: ...

    def nbytes(self, tokens: int, snapshots: int) -> int:
        """The most memory that the layer takes for so many tokens, with so many lengths kept."""


@dataclass(frozen=True)
class SharedSpec:
    source: int  # The layer whose keys and values it reads.

    def new_layer(self) -> CacheLayer:
        return CacheLayer()

    def nbytes(self, tokens: int, snapshots: int) -> int:
        return 0
