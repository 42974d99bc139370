"""A span of a cache's tokens as named tensors, and back. docs/caches.md lists the names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from foveal.errors import FovealError
from foveal.hf.caching.layers import ConvertedLayer, IndexLayer, length_of
from foveal.hf.caching.windows import WindowLayer
from foveal.host import tensorfile as host
from foveal.host.layout import whole_blocks
from foveal.host.memory import populate
from foveal.host.parallel import for_each
from foveal.host.row_checksums import row_checksums
from foveal.ops.arrays import classified_errors, to_array, to_tensor
from foveal.ops.index import KVIndex
from foveal.ops.native import lib
from foveal.ops.tensorfile import TensorFile

Stored = Mapping[str, Tensor] | host.TensorFile

# By exact type: a subclass may hold more than we know to save.
_STORABLE = (
    IndexLayer,
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    WindowLayer,
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)


def check_storable(cache: DynamicCache) -> None:
    for layer in cache.layers:
        if type(layer) not in _STORABLE and not isinstance(layer, ConvertedLayer):
            raise FovealError(f"Foveal cannot save a cache that has a {type(layer).__name__}")


def extract(cache: DynamicCache, start: int, stop: int) -> dict[str, Tensor]:
    """The tensors that take a cache of `start` tokens to `stop`.

    Unless the cache is croppable, `stop` must be its length.
    """
    return {
        f"layers.{number}.{name}": tensor
        for number, layer in enumerate(cache.layers)
        for name, tensor in _parts(layer, start, stop).items()
    }


def checksums_of_rows(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A checksum for each row that `extract` gave, so that a budget can read rows one by one."""
    layers = [name.removesuffix(".codes") for name in tensors if name.endswith(".codes")]
    checksums = {}
    for name in layers:
        keys, values = tensors[f"{name}.keys"], tensors[f"{name}.values"]
        if keys.shape[3] % lib.WIDTH_UNIT == 0:
            own = row_checksums(to_array(keys), to_array(values))
            checksums[f"{name}.row_checksums"] = to_tensor(own)
    return checksums


def _parts(layer: Any, start: int, stop: int) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    if start == stop:
        return parts
    if isinstance(layer, IndexLayer) and (storage := layer.storage):
        parts["keys"], parts["values"] = (storage.gather(start, stop, part) for part in (0, 1))
        blocks = whole_blocks(start, stop)  # So that no segment's codes depend on another's rows.
        parts["codes"] = storage.codes[blocks.start : blocks.stop]
    if isinstance(layer, DynamicLayer) and layer.get_seq_length():
        for name in ("keys", "values"):
            held = getattr(layer, name)
            forgotten = layer.get_seq_length() - held.shape[-2]
            parts[name] = held[..., max(start - forgotten, 0) : stop - forgotten, :].clone()
    if isinstance(layer, LinearAttentionLayer):
        parts["count"] = layer.cumulative_length_linear
        for i in range(layer.number_of_states):
            if (conv := layer.conv_states[i]) is not None:
                parts[f"conv.{i}"] = conv[..., -layer.conv_kernel_size[i] :]  # type: ignore[operator]
            if (recurrent := layer.recurrent_states[i]) is not None:
                parts[f"recurrent.{i}"] = recurrent
    if isinstance(layer, ConvertedLayer):
        parts = layer.export()
    return parts


@classified_errors()
def extend(cache: DynamicCache, decoder: PreTrainedModel, stored: Stored, stop: int) -> None:
    """Adds what `extract` gave from the cache's present length on.

    If it raises, some layers may have been extended and others not.
    """
    tensors = _as_tensors(stored)
    start, device, dtype = length_of(cache), decoder.device, decoder.dtype
    names: dict[str, list[str]] = {}
    for name in tensors:
        if name.startswith("layers."):
            _, number, part = name.split(".", 2)
            names.setdefault(number, []).append(part)
    for n, layer in enumerate(cache.layers):
        own = names.pop(str(n), [])
        if "codes" in own and isinstance(layer, IndexLayer) and isinstance(tensors, TensorFile):
            _start_index(layer, tensors, n, decoder)
            if layer.host:
                layer.host.restore(tensors.arrays, f"layers.{n}.")
                continue
        parts = {part: tensors[f"layers.{n}.{part}"].to(device) for part in own}
        if isinstance(layer, IndexLayer) and stop > start:
            _extend_index(_start_index(layer, tensors, n, decoder), parts)
        elif isinstance(layer, DynamicLayer) and "keys" in parts:
            _extend_rows(layer, parts, dtype, stop)
        if isinstance(layer, LinearAttentionLayer) and stop > start:
            _set_states(layer, parts)
        if isinstance(layer, ConvertedLayer) and stop > start:
            layer.restore(parts, stop)
    if names or length_of(cache) != stop or not is_level(cache):
        raise ValueError(f"the layers do not hold {stop} tokens")


@classified_errors()
def make_room(
    cache: DynamicCache, decoder: PreTrainedModel, first: Stored, length: int, spare: int
) -> None:
    """Gets the memory for `length` tokens, and room for `spare` more, in each index layer.

    An empty cache takes its shapes from `first`, the tensors that will extend it next.
    """
    regions, tensors = [], _as_tensors(first)
    for n, layer in enumerate(cache.layers):
        if isinstance(layer, IndexLayer):
            _start_index(layer, tensors, n, decoder)._storage.reserve(length, spare)
            if layer.host:
                regions += layer.host.pages.arrays_between(layer.host.length, length)
    for_each(populate, regions)


def is_level(cache: DynamicCache) -> bool:
    """Whether all layers hold as many tokens. They do not after a call was cut off."""
    layers = [x for x in cache.layers if isinstance(x, (IndexLayer, DynamicLayer, ConvertedLayer))]
    return len({layer.get_seq_length() for layer in layers}) <= 1


def _as_tensors(stored: Stored) -> Mapping[str, Tensor]:
    return TensorFile(stored) if isinstance(stored, host.TensorFile) else stored


def _start_index(
    layer: IndexLayer, tensors: Mapping[str, Tensor], number: int, decoder: PreTrainedModel
) -> KVIndex:
    """The layer's index. If it has none yet, it gets an empty one, shaped for the stored keys."""
    if layer.index is None:
        name = f"layers.{number}.keys"
        keys = tensors.arrays.entry(name) if isinstance(tensors, TensorFile) else tensors[name]
        batch, heads, _, dim = keys.shape
        empty = torch.empty(batch, heads, 0, dim, dtype=decoder.dtype, device=decoder.device)
        layer.lazy_initialization(empty, empty)
    assert layer.index is not None
    return layer.index


def _extend_index(index: KVIndex, parts: dict[str, Tensor]) -> None:
    keys, values = parts["keys"], parts["values"]
    if "codes" in parts:
        index._check_pair(keys, values)
        index._storage.extend(keys, values, parts["codes"])
    else:  # The index did not serve this layer where it was saved.
        index.append(keys, values)


def _extend_rows(layer: Any, parts: dict[str, Tensor], dtype: torch.dtype, stop: int) -> None:
    keys, values = parts["keys"], parts["values"]
    if "codes" in parts:  # The index served this layer where it was saved.
        keys, values = keys.to(dtype), values.to(dtype)
    layer.update(keys, values)
    if isinstance(layer, DynamicSlidingWindowLayer):
        if layer.keys is None or layer.keys.shape[-2] != min(stop, layer.sliding_window - 1):
            raise ValueError("a sliding layer's window is not filled")
        layer.cumulative_length = stop


def _set_states(layer: LinearAttentionLayer, parts: dict[str, Tensor]) -> None:
    for i in range(layer.number_of_states):
        if f"conv.{i}" in parts:
            layer.update_conv_state(parts[f"conv.{i}"], i)
        if f"recurrent.{i}" in parts:
            layer.update_recurrent_state(parts[f"recurrent.{i}"], i)
    layer.cumulative_length_linear.copy_(parts["count"])
