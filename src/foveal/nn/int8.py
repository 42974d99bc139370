"""Modules with int8 weights. Their state dicts hold floats, so a saved model loads anywhere."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.ops.int8 import Int8Matrix, dequantize, linear, mix_experts
from foveal.ops.native import lib


class _Int8Module(nn.Module):
    packed: Tensor

    def __init__(self, packed: Tensor) -> None:
        super().__init__()
        self.register_buffer("packed", packed, persistent=False)

    def float_weights(self) -> dict[str, Tensor]:
        """As the module that this one replaced would hold them."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x for name, x in self.float_weights().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)


class _OneMatrix(_Int8Module):
    def __init__(self, matrix: Int8Matrix, transposed: bool = False) -> None:
        super().__init__(matrix.data)
        self.out_features, self.in_features = matrix.outputs, matrix.inputs
        self.transposed = transposed

    @property
    def matrix(self) -> Int8Matrix:
        return Int8Matrix(self.packed, self.out_features, self.in_features)

    @property
    def weight(self) -> Tensor:
        """A float32 copy, for code that reads the weight itself."""
        weight = dequantize(self.matrix)
        return weight.T.contiguous() if self.transposed else weight

    def float_weights(self) -> dict[str, Tensor]:
        return {"weight": self.weight}

    def extra_repr(self) -> str:
        return f"{self.out_features} x {self.in_features}"


class Int8Linear(_OneMatrix):
    bias: nn.Parameter | None

    def __init__(
        self, matrix: Int8Matrix, bias: nn.Parameter | None, transposed: bool = False
    ) -> None:
        super().__init__(matrix, transposed)
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.matrix, self.bias)


class Int8Embedding(_OneMatrix):
    def forward(self, ids: Tensor) -> Tensor:
        return dequantize(self.matrix, ids)


class Int8Experts(_Int8Module):
    """`packed` is [experts, bytes], with each one's gate, up and down matrices side by side."""

    def __init__(self, packed: Tensor, channels: int, inner: int) -> None:
        super().__init__(packed)
        self.shapes = [(inner, channels), (inner, channels), (channels, inner)]

    def expert(self, number: int) -> tuple[Int8Matrix, ...]:
        parts = self.packed[number].split([lib.packed_bytes(*shape) for shape in self.shapes])
        return tuple(Int8Matrix(x, *shape) for x, shape in zip(parts, self.shapes, strict=True))

    @property
    def experts(self) -> list[tuple[Int8Matrix, ...]]:
        return [self.expert(number) for number in range(len(self.packed))]

    def float_weights(self) -> dict[str, Tensor]:
        gate, up, down = (
            torch.stack([dequantize(matrix) for matrix in kind])
            for kind in zip(*self.experts, strict=True)
        )
        return {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_index.numel() == 0:
            return torch.zeros_like(hidden_states)
        used, chosen = top_k_index.unique(return_inverse=True)  # A step needs few of the many.
        experts = [self.expert(number) for number in used.tolist()]
        return mix_experts(hidden_states, experts, chosen, top_k_weights)
