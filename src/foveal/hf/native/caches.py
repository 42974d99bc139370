"""A transformers cache's layers, as the blocks fill them."""

from typing import Any

import torch
from transformers.cache_utils import DummyLayer, LinearAttentionLayer

from foveal.cache.index import IndexSpec
from foveal.cache.layer import LayerSpec
from foveal.cache.recurrent import RecurrentSpec
from foveal.cache.window import WindowSpec
from foveal.hf.caching.layers import IndexLayer
from foveal.hf.caching.windows import host_window, is_plain
from foveal.hf.state import EnabledState
from foveal.host.index import HostIndex
from foveal.host.layout import Shape
from foveal.ops.arrays import dtype_name
from foveal.ops.decoder import LayerMemory
from foveal.ops.native import address, lib


class _LinearState:
    """The `LayerMemory` of a linear layer, whose tensors the blocks change in place."""

    def __init__(self, layer: Any, spec: RecurrentSpec, batch: int) -> None:
        self._layer = layer
        recent, matrices = address(layer.conv_states[0]), address(layer.recurrent_states[0])
        self.handle = lib.RecurrentState(recent, matrices, 0, batch, *spec.sizes)

    @property
    def length(self) -> int:
        return int(self._layer.cumulative_length_linear)

    @length.setter
    def length(self, length: int) -> None:
        self._layer.cumulative_length_linear.fill_(length)
        self._layer.has_previous_state[0] = True

    def reserve(self, length: int) -> None:
        """Its size is fixed."""

    def widen(self) -> None:
        """It is float32 already."""


def memories_of(
    cache: Any, state: EnabledState, specs: list[LayerSpec], batch: int
) -> list[LayerMemory | None] | None:
    """Each layer's memory, which is None if it reads another's.

    Returns None unless all are on the CPU, of the blocks' kinds and sizes, and of one length.
    """
    if len(cache.layers) != len(specs):
        return None
    memories: list[LayerMemory | None] = []
    for layer, spec in zip(cache.layers, specs, strict=True):
        memory: LayerMemory | None = None
        if isinstance(spec, IndexSpec):
            memory = _index(layer, Shape(batch, spec.num_kv_heads, spec.head_dim))
        elif isinstance(spec, WindowSpec):
            shape = Shape(batch, spec.num_kv_heads, spec.head_dim)
            dtype = getattr(cache, "_cache_dtype", state.cache_dtype) or torch.float16
            memory = host_window(layer, shape, spec.window, dtype_name(dtype))
        elif isinstance(spec, RecurrentSpec):
            memory = _linear_state(layer, spec, batch)
        elif type(layer) is DummyLayer:
            memories.append(None)
            continue
        if memory is None:
            return None
        memories.append(memory)
    return memories if len({x.length for x in memories if x is not None}) == 1 else None


def _index(layer: Any, shape: Shape) -> HostIndex | None:
    if type(layer) is not IndexLayer:
        return None
    if layer.index is None:
        empty = torch.empty(shape.rows(0), dtype=torch.float32)
        layer.lazy_initialization(empty, empty)
    assert layer.index is not None
    host = layer.host
    return host if host is not None and host.shape == shape and not layer.index._graph else None


def _linear_state(layer: Any, spec: RecurrentSpec, batch: int) -> _LinearState | None:
    if type(layer) is not LinearAttentionLayer or layer.record_past or layer.number_of_states != 1:
        return None
    recent, matrices = (batch, *spec.recent), spec.matrices and (batch, *spec.matrices)
    if not layer.has_previous_state[0]:
        layer.lazy_initialization(
            torch.zeros(recent, dtype=torch.float32),
            torch.zeros(matrices, dtype=torch.float32) if matrices else None,
        )
    for tensor, shape in ((layer.conv_states[0], recent), (layer.recurrent_states[0], matrices)):
        if shape and not (
            tensor is not None and is_plain(tensor, shape) and tensor.is_contiguous()
        ):
            return None
    return _LinearState(layer, spec, batch)
