"""What the encoders are built from. States are float32 [tokens, channels]."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.host.native import lib
from foveal.host.weights import FORMATS, Weight, packed_bytes
from foveal.models.activation import TANH_GELU

Floats = NDArray[np.float32]

_FORMAT = "rot8"
_DTYPES = {"F16": np.float16, "BF16": np.uint16, "F32": np.float32}  # In the order of `Storage`.
_LEAST_EXPONENT = -40  # Subnormal weights would be slow.


class Tensors:
    """A safetensors file, mapped. Its own library would need torch for bfloat16."""

    def __init__(self, path: Path) -> None:
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r"))
        self._start = 8 + int.from_bytes(self._bytes[:8].tobytes(), "little")
        header = json.loads(self._bytes[8 : self._start].tobytes())
        self._header = {k.removeprefix("bert.").removeprefix("roberta."): header[k] for k in header}

    def __contains__(self, name: str) -> bool:
        return name in self._header

    def stored(self, name: str) -> NDArray[Any]:
        """bfloat16 comes as uint16."""
        entry = self._header[name]
        start, stop = (self._start + offset for offset in entry["data_offsets"])
        return self._bytes[start:stop].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    def read(self, name: str, rows: Any = ...) -> Floats:
        """A copy."""
        stored = self.stored(name)[rows]
        if stored.dtype == np.uint16:
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return np.array(stored, np.float32)

    def linear(self, module: str, rows: Any = ...) -> "Linear":
        bias = self.read(f"{module}.bias", rows) if f"{module}.bias" in self else None
        return Linear(self.stored(f"{module}.weight")[rows], bias)


class Linear:
    def __init__(self, weight: NDArray[Any], bias: Floats | None) -> None:
        weight = np.require(weight, requirements=["C", "A"])
        data = np.empty(packed_bytes(_FORMAT, weight.shape), np.uint8)
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError("a bias does not fit its matrix")
        storage = list(_DTYPES.values()).index(weight.dtype.type)
        outputs, inputs = weight.shape
        lib.pack(FORMATS[_FORMAT], weight.ctypes.data, storage, outputs, inputs, data.ctypes.data)
        # The kernels hold only the addresses of these.
        self._weight, self._bias = Weight(_FORMAT, weight.shape, data), bias
        self.matrix = self._weight.matrix(0 if bias is None else bias.ctypes.data)

    def __call__(self, x: Floats) -> Floats:
        x = _checked(x, self.matrix.inputs)
        out = np.empty((len(x), self.matrix.outputs), np.float32)
        lib.linear(self.matrix, x.ctypes.data, len(x), out.ctypes.data)
        return out


class Mlp:
    """down(GELU(gate(x)) * up(x)), with GELU in its tanh form."""

    def __init__(self, gate: Linear, up: Linear, down: Linear) -> None:
        self._parts = gate, up, down
        shapes = {(x.matrix.outputs, x.matrix.inputs) for x in (gate, up)}
        if shapes != {(down.matrix.inputs, down.matrix.outputs)}:
            raise ValueError("the matrices of an MLP do not fit together")
        self._experts = [lib.Expert(gate.matrix, up.matrix, down.matrix, TANH_GELU.describe())]

    def __call__(self, x: Floats, residual: Floats) -> Floats:
        x, out = _checked(x, self._parts[0].matrix.inputs), np.empty(x.shape, np.float32)
        out[:] = residual
        chosen, shares = np.zeros(len(x), np.int64), np.ones(len(x), np.float32)
        routes = chosen.ctypes.data, shares.ctypes.data, 1
        lib.add_experts(self._experts, x.ctypes.data, len(x), *routes, out.ctypes.data)
        return out


class Norm:
    def __init__(self, tensors: Tensors, name: str, epsilon: float) -> None:
        self._gain, self._epsilon = tensors.read(f"{name}.weight"), epsilon
        self._bias = tensors.read(f"{name}.bias") if f"{name}.bias" in tensors else None

    def __call__(self, x: Floats) -> Floats:
        y: Floats = x - x.mean(-1, keepdims=True)
        y *= (np.einsum("ij,ij->i", y, y)[:, None] / y.shape[1] + self._epsilon) ** -0.5
        y *= self._gain
        if self._bias is not None:
            y += self._bias
        return y


def attend(query: Floats, key: Floats, value: Floats, mask: Floats | None = None) -> Floats:
    """From [tokens, heads, channels] each to states. `mask` adds to scores [keys, queries]."""
    scale = query.shape[-1] ** -0.5
    # Queries lie along the last axis, since NumPy reduces short columns faster than short rows.
    scores = key.transpose(1, 0, 2) @ np.multiply(query.transpose(1, 2, 0), scale, order="C")
    if mask is not None:
        scores += mask
    scores -= scores.max(1, keepdims=True)
    np.clip(scores, _LEAST_EXPONENT, 0, out=scores)
    weights = np.exp(scores, out=scores).transpose(0, 2, 1)
    mixed: Floats = weights @ value.transpose(1, 0, 2)
    mixed /= weights @ np.ones((len(key), 1), np.float32)
    return mixed.transpose(1, 0, 2).reshape(len(query), -1)


def _checked(x: Floats, channels: int) -> Floats:
    """The kernels would read past an input that a faulty checkpoint made too narrow."""
    if x.shape[1] != channels:
        raise ValueError(f"a matrix takes {channels} channels, not {x.shape[1]}")
    return np.ascontiguousarray(x, np.float32)
