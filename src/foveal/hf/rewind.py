"""Taking a cache back to an earlier length."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer

from foveal.hf.layers import IndexLayer, length_of

# Sliding and linear layers forget their past, so they cannot be cropped back to it.
_CROPPABLE = (IndexLayer, DynamicLayer, DummyLayer)


def is_croppable(cache: DynamicCache) -> bool:
    return all(type(layer) in _CROPPABLE for layer in cache.layers)


def crop_to(cache: DynamicCache, length: int) -> None:
    """Crops the layers that can be, each from its own length: a call may have been cut off."""
    layers: list[Any] = cache.layers
    for layer in layers:
        if type(layer) in (IndexLayer, DynamicLayer):
            layer.crop(length - layer.get_seq_length())


class Mark:
    """A cache's present state, to return to as long as its tokens so far stay in it."""

    def __init__(self, cache: DynamicCache) -> None:
        self.length = length_of(cache)
        layers = enumerate(cache.layers)
        self._copies = copy.deepcopy({n: x for n, x in layers if type(x) not in _CROPPABLE})

    def restore(self, cache: DynamicCache) -> None:
        crop_to(cache, self.length)
        for number, layer in copy.deepcopy(self._copies).items():
            cache.layers[number] = layer


@contextmanager
def restored(cache: DynamicCache) -> Iterator[None]:
    """Takes whatever is added inside the block out of the cache again."""
    mark = Mark(cache)
    try:
        yield
    finally:
        mark.restore(cache)
