"""Foveal's own kinds of layer in a transformers cache, and what can be asked of any layer."""

from abc import abstractmethod
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from foveal.errors import FovealError
from foveal.hf.caching.windows import WindowLayer
from foveal.hf.masks import binds
from foveal.hf.state import LAYER_KEY, STATE_KEY, EnabledState
from foveal.host.budget import Budget
from foveal.host.index import HostIndex
from foveal.host.paged import FilePages, Traffic
from foveal.ops.backends.cpu import CpuStorage
from foveal.ops.index import KVIndex, host_index
from foveal.ops.storage import Storage


class IndexLayer(CacheLayerMixin):
    """Keeps a layer's keys and values in a `KVIndex`, which it makes from the first of them."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    budget: Budget | None = None

    def __init__(self, cache_dtype: torch.dtype | None, budget: Budget | None = None) -> None:
        self.cache_dtype, self.budget = cache_dtype, budget
        self.index: KVIndex | None = None
        self._model_dtype = torch.float32

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.index is not None

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return None if self.index is None else self.index.keys.to(self._model_dtype)

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return None if self.index is None else self.index.values.to(self._model_dtype)

    @property
    def storage(self) -> Storage | None:
        return None if self.index is None else self.index._storage

    @property
    def host(self) -> HostIndex | None:
        return None if self.index is None else host_index(self.index)

    @property
    def rows(self) -> int:
        return 0 if self.index is None else self.index._storage.shape.batch

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._model_dtype = key_states.dtype
        index = KVIndex(key_states[:, :, :0], value_states[:, :, :0], cache_dtype=self.cache_dtype)
        if self.budget is not None:
            shape, device = index._storage.shape, key_states.device
            index._storage = CpuStorage(shape, index.cache_dtype, device, self.budget)
        self.index = index

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if self.index is None:
            self.lazy_initialization(key_states, value_states)
        assert self.index is not None
        self.index.append(key_states, value_states)
        call = options.get("kwargs") or {}
        if STATE_KEY in call:
            call[LAYER_KEY] = self
        # Some other attention, or Gemma 4's drafter, needs whole tensors.
        if STATE_KEY not in call or call.get("return_shared_kv_states"):
            return self.index._tensors(key_states.dtype)
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_seq_length(self) -> int:
        return 0 if self.index is None else len(self.index)

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.index = None

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise FovealError(f"crop takes minus the tokens to remove, not {tokens_to_remove}")
        if self.index is not None:
            self.index.truncate(max(len(self.index) + int(tokens_to_remove), 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.index is not None:
            self.index.select(torch.arange(self.rows)[torch.as_tensor(indices).cpu()])


class ConvertedLayer(CacheLayerMixin):
    """The cache of a layer that a conversion put in place of attention. It cannot be cropped."""

    is_sliding = False
    supports_early_init = False

    @property
    @abstractmethod
    def rows(self) -> int:
        """The batch size, or 0 while it is empty."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def growth(self) -> list[tuple[float, float]]:
        """For each tensor that it holds: the bytes that a token adds, and up to how many tokens."""

    @abstractmethod
    def export(self) -> dict[str, Tensor]:
        """A copy of the state after the last token, named as in docs/caches.md."""

    @abstractmethod
    def restore(self, parts: dict[str, Tensor], length: int) -> None:
        """Takes the state that `export` gave after `length` tokens."""


def holds_every_key(layer: Any, config: Any) -> bool:
    """Whether a cache layer holds all keys and values and, unlike subclasses, nothing else."""
    if type(layer) is DynamicSlidingWindowLayer:
        return not binds(layer.sliding_window, config)
    return type(layer) is DynamicLayer


def adopt(
    cache: DynamicCache, config: Any, state: EnabledState, cache_dtype: torch.dtype | None
) -> None:
    """Turns the layers that the index serves into index layers, keeping what they hold."""
    layers: list[Any] = cache.layers
    if cache.layer_class_to_replicate is DynamicLayer:
        layers.extend(DynamicLayer() for _ in range(len(state.reasons) - len(layers)))
    for number, layer in enumerate(layers):
        if holds_every_key(layer, config) and state.serves(number):
            indexed = IndexLayer(cache_dtype, state.budget)
            if layer.keys is not None and layer.values is not None and layer.get_seq_length():
                indexed.update(layer.keys, layer.values)
            layers[number] = indexed


def cache_among(*values: Any) -> Cache | None:
    """Finds the cache in a call's arguments or outputs, whatever the model names it."""
    return next((value for value in values if isinstance(value, Cache)), None)


def rows_in(cache: DynamicCache) -> int:
    """A cache's batch size; 0 if it is empty or does not tell."""
    return next(filter(None, map(_rows_of, cache.layers)), 0)


def _rows_of(layer: Any) -> int:
    if type(layer) is DummyLayer or not layer.get_seq_length():
        return 0
    if isinstance(layer, (IndexLayer, ConvertedLayer)):
        return layer.rows
    if isinstance(layer, WindowLayer):
        return layer.rows.shape.batch
    held = getattr(layer, "conv_states", {}).get(0, getattr(layer, "keys", None))
    return 0 if held is None else len(held)


def lengths_of(cache: DynamicCache) -> list[int]:
    layers: list[Any] = cache.layers
    return [0 if type(x) is DummyLayer else int(x.get_seq_length()) for x in layers]


def length_of(cache: DynamicCache) -> int:
    return max(lengths_of(cache), default=0)


def paged_storages(cache: DynamicCache) -> list[FilePages]:
    """The pages of each layer that is under a memory budget."""
    hosts = (layer.host for layer in cache.layers if isinstance(layer, IndexLayer))
    return [host.paged for host in hosts if host and host.paged]


def traffic_of(cache: DynamicCache) -> Traffic:
    """What the layers of a filled cache under a memory budget have read, together."""
    counts = (astuple(storage.traffic) for storage in paged_storages(cache))
    return Traffic(*map(sum, zip(*counts, strict=True)))
