"""The cache of a layer whose whole past is one state of a fixed size."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from foveal.cache.layer import CacheLayer
from foveal.host.dtypes import Array, bytes_of
from foveal.host.memory import address, allocate
from foveal.host.native import lib
from foveal.host.tensorfile import TensorFile
from foveal.host.threads import thread_count

_DRAFT_TOKENS = 16  # The usual limit of a tentative pass.


@dataclass(frozen=True, eq=False)
class RecurrentSpec:
    recent: tuple[int, int]  # The shape of the convolution's last inputs: [channels, taps].
    matrices: tuple[int, int, int] | None  # The shape of the heads' states, if it has heads.
    mixer: lib.Recurrent
    weights: object  # Only to keep alive what the mixer points to.
    delayed: tuple[int, int, int] | None = None  # The shape of the writes that wait their turn.

    @property
    def sizes(self) -> tuple[int, int]:
        """The floats of the convolution, and those of the heads."""
        return math.prod(self.recent), sum(math.prod(x) for x in (self.matrices, self.delayed) if x)

    def new_layer(self) -> "RecurrentLayer":
        return RecurrentLayer(self)

    def nbytes(self, tokens: int, snapshots: int) -> int:
        """With the copy and the journal of a tentative pass."""
        return 4 * ((snapshots + 2) * sum(self.sizes) + _DRAFT_TOKENS * self.mixer.projected_size())


class _Undo(NamedTuple):
    """Leads to any length in a tentative pass: the state before it, and its tokens' inputs."""

    start: int
    state: Array
    journal: Array


class RecurrentLayer(CacheLayer):
    """Can go back to a kept length, and to any in its latest pass if that was tentative."""

    forgets = True

    def __init__(self, spec: RecurrentSpec) -> None:
        self._spec, self._length = spec, 0
        self._state = allocate((sum(spec.sizes),), "float32")
        self._state[:] = 0
        self._is_torn = False  # Whether a change of the state has stopped partway.
        self._snapshots: dict[int, Array] = {}
        self._undo: _Undo | None = None
        self._spare: Array | None = None  # For an `_Undo`: new memory each time would be slow.

    @property
    def handle(self) -> lib.RecurrentState:
        recent_size, matrices_size = self._spec.sizes
        parts = map(address, np.split(self._state, [recent_size]))
        journal = address(self._undo.journal) if self._undo else 0
        return lib.RecurrentState(next(parts), next(parts), journal, 1, recent_size, matrices_size)

    @property
    def nbytes(self) -> int:
        return self._state.nbytes * (1 + len(self._snapshots) + (self._spare is not None))

    def advance_to(self, length: int) -> None:
        self._length = length

    def open(self, stop: int, is_tentative: bool) -> None:
        self._undo = None
        if is_tentative:
            self._spare = self._copy(self._spare)
            journal = np.empty((stop - self._length, self._spec.mixer.projected_size()), np.float32)
            self._undo = _Undo(self._length, self._spare, journal)

    def mark_torn(self) -> None:
        self._is_torn, self._undo = True, None

    def keep(self, lengths: Collection[int]) -> None:
        self._snapshots = {n: x for n, x in self._snapshots.items() if n in lengths}
        if self._length in lengths and self._length not in self._snapshots and not self._is_torn:
            self._snapshots[self._length] = self._copy(None)

    def reachable(self, length: int) -> int:
        is_present = length == self._length and not self._is_torn
        if is_present or (self._undo and length >= self._undo.start):
            return length
        return max((n for n in self._snapshots if n <= length), default=0)

    def truncate(self, length: int) -> None:
        if length == self._length and not self._is_torn:
            return
        undo, self._is_torn = self._undo, True
        if undo and length >= undo.start:
            self._state, self._spare = undo.state, self._state
            journaled, self._undo = self.handle, None
            self._spec.mixer.replay(journaled, undo.start, length - undo.start, thread_count())
        else:
            self._undo = None
            self._state[:] = self._snapshots[length] if length else 0
        self._length, self._is_torn = length, False

    def borrow(self, other: Self, length: int, room: int, shared: int) -> None:
        self._state[:], self._length, self._is_torn = other._state, other._length, other._is_torn
        self._snapshots = dict(other._snapshots)  # They are never written.
        if undo := other._undo:  # Replaying overwrites both parts.
            self._undo = _Undo(undo.start, undo.state.copy(), undo.journal.copy())
        self.truncate(length)
        self._snapshots, self._undo = {}, None

    def export(self, start: int, stop: int) -> dict[str, Array]:
        return {"count": np.array(stop, np.int64), **self._parts()}

    def restore(self, file: TensorFile, prefix: str, stop: int) -> None:
        if (count := file[f"{prefix}count"].item()) != stop:
            raise ValueError(f"{prefix}count is {count}, not {stop}")
        self.mark_torn()
        for name, part in self._parts().items():
            entry = file.entry(prefix + name)
            if (entry.dtype, entry.shape) != ("float32", part.shape):
                raise ValueError(f"{prefix}{name} must be float32 {list(part.shape)}")
            file.read_into(prefix + name, [bytes_of(part)])
        self._length, self._is_torn = stop, False

    def _parts(self) -> dict[str, Array]:
        """Views of the state, named and shaped as a transformers cache has them."""
        spec, rest, parts = self._spec, self._state, {}
        shapes = {"conv.0": spec.recent, "recurrent.0": spec.matrices, "delayed": spec.delayed}
        for name, shape in shapes.items():
            if shape:
                part, rest = np.split(rest, [math.prod(shape)])
                parts[name] = part.reshape(1, *shape)
        return parts

    def _copy(self, room: Array | None) -> Array:
        room = allocate(self._state.shape, "float32") if room is None else room
        room[:] = self._state
        return room
