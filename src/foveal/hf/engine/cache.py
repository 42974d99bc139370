"""A `foveal.Cache`, whatever its kinds of layer, as the engine's `ModelCache`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from transformers import DynamicCache, PreTrainedModel

from foveal.cache.base import RECENT_SNAPSHOTS
from foveal.hf.caching.cache import scratch_cache
from foveal.hf.caching.rewind import Snapshot, is_croppable, truncate
from foveal.hf.caching.segments import check_storable, extend, extract, make_room
from foveal.hf.state import decoder_of, state_of
from foveal.host.tensorfile import TensorFile
from foveal.ops.arrays import to_array


def _empty_cache(model: PreTrainedModel) -> DynamicCache:
    decoder = decoder_of(model)
    return scratch_cache(model) if state_of(decoder) else DynamicCache(config=decoder.config)


class TransformersCache:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.inner = model, _empty_cache(model)
        self.forgets = not is_croppable(self.inner)
        self._length = 0
        self._is_torn = False  # True once a change has stopped partway through the layers.
        self._snapshots: list[Snapshot] = []
        self._wanted_room: tuple[int, int] | None = None

    def __len__(self) -> int:
        return self._length

    @contextmanager
    def changing(self, length: int) -> Iterator[None]:
        """For a block that takes `inner` to this length."""
        self._is_torn = True
        with torch.inference_mode():
            yield
        self._length, self._is_torn = length, False

    @torch.inference_mode()
    def snapshot(self) -> None:
        if self.forgets and all(x.length != self._length for x in self._snapshots):
            self._snapshots.append(Snapshot(self.inner))
            del self._snapshots[1:-RECENT_SNAPSHOTS]

    def reachable(self, length: int) -> int:
        if not self.forgets or (self._length <= length and not self._is_torn):
            return min(length, self._length)
        return max((x.length for x in self._snapshots if x.length <= length), default=0)

    def truncate(self, length: int) -> None:
        if length == self._length and not self._is_torn:
            return
        with self.changing(length):
            self._snapshots = [x for x in self._snapshots if 0 < x.length <= length]
            if length == 0:
                self.inner = _empty_cache(self._model)
            elif self.forgets:
                self._snapshots[-1].restore(self.inner)
            else:
                truncate(self.inner, length)

    @torch.inference_mode()
    def export(self, start: int, stop: int) -> dict[str, NDArray[Any]]:
        check_storable(self.inner)
        return {name: to_array(x) for name, x in extract(self.inner, start, stop).items()}

    def reserve(self, length: int, spare: int) -> None:
        self._wanted_room = length, spare  # An empty cache learns its shapes from the first file.

    def restore(self, file: TensorFile, stop: int) -> None:
        decoder = decoder_of(self._model)
        with self.changing(stop):
            if self._wanted_room is not None:
                make_room(self.inner, decoder, file, *self._wanted_room)
                self._wanted_room = None
            extend(self.inner, decoder, file, stop)
