"""A sliding layer of a transformers cache, while the native blocks fill it."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from foveal.host.layout import Shape
from foveal.host.window import HostWindow
from foveal.ops.arrays import to_array, to_tensor

_HELD = ("keys", "values", "cumulative_length")


class WindowLayer(DynamicSlidingWindowLayer):
    """Holds its rows in a `HostWindow`, to which a step adds a token without copying the rest.

    Any use of its tensors turns it back into its parent, whose methods therefore all work.
    """

    _layer_type = None  # Or transformers would register it for every model.
    rows: HostWindow

    def __getattr__(self, name: str) -> Any:
        if name == "cumulative_length":
            return self.rows.length
        if name not in _HELD:
            raise AttributeError(name)
        return getattr(self._as_tensors(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self._as_tensors() if name in _HELD else self)[name] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_tensors().__reduce_ex__(protocol)

    def _as_tensors(self) -> DynamicSlidingWindowLayer:
        rows = self.rows
        keys, values = (to_tensor(rows.gather(0, part)).float() for part in (0, 1))
        vars(self).update(keys=keys, values=values, cumulative_length=rows.length)
        object.__setattr__(self, "__class__", DynamicSlidingWindowLayer)
        del vars(self)["rows"]
        return self


def host_window(layer: Any, shape: Shape, window: int, dtype: str) -> HostWindow | None:
    """The layer's rows, which it moves to a `HostWindow` if need be. None if they do not fit."""
    is_window = type(layer) in (WindowLayer, DynamicSlidingWindowLayer)
    if not is_window or layer.record_past or layer.sliding_window != window:
        return None
    if isinstance(layer, WindowLayer):
        return layer.rows if layer.rows.shape == shape else None
    rows = HostWindow(shape, window, dtype)
    if length := layer.cumulative_length:
        expected = shape.rows(len(rows.needed_at(length)))
        if not all(is_plain(x, expected) for x in (layer.keys, layer.values)):
            return None
        rows.extend(to_array(layer.keys), to_array(layer.values), length)
    vars(layer).update(rows=rows, is_initialized=True, device=torch.device("cpu"))
    layer.__class__ = WindowLayer
    for name in _HELD:
        del vars(layer)[name]
    return rows


def is_plain(tensor: Tensor | None, shape: tuple[int, ...]) -> bool:
    """Whether it is float32 of this shape, on the CPU and outside any graph."""
    if type(tensor) is not Tensor or tensor.requires_grad:
        return False
    return tensor.shape == shape and tensor.dtype == torch.float32 and tensor.is_cpu
