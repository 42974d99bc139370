"""Packed matrices, in any format of `host/weights.py`, and products with them.

All but the float formats round their inputs to 8 bits as they come, with a scale for every 32 or
64 channels, so an outlier channel costs precision in its own group only.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from foveal.errors import FovealError
from foveal.host.weights import FORMATS, packed_bytes
from foveal.models.activation import SILU, Activation
from foveal.ops.arrays import allocate
from foveal.ops.native import address, lib
from foveal.ops.storage import DTYPES


@dataclass(frozen=True)
class PackedMatrix:
    data: Tensor  # uint8 [packed_bytes(format, (outputs, inputs))]
    outputs: int
    inputs: int
    format: str
    bias: Tensor | None = None  # float32 [outputs]

    def describe(self) -> lib.Matrix:
        """The kernels' view of the matrix. It holds addresses, so the tensors must outlive it."""
        if not self.data.is_cpu:
            raise FovealError(
                f"{self.format} weights run on the CPU only, not on {self.data.device}"
            )
        shape = self.outputs, self.inputs
        return lib.Matrix(self.data.data_ptr(), address(self.bias), *shape, FORMATS[self.format])


@dataclass(frozen=True)
class ExpertLayout:
    """The sizes of a layer's experts. Each is its gate, up and down matrices, side by side."""

    count: int
    hidden_size: int
    intermediate_size: int
    formats: tuple[str, ...]  # Of those three matrices, in every expert.
    activation: Activation = SILU

    @property
    def shapes(self) -> list[tuple[int, int]]:
        widening = self.intermediate_size, self.hidden_size
        return [widening, widening, (self.hidden_size, self.intermediate_size)]

    @cached_property
    def matrix_bytes(self) -> list[int]:
        return list(map(packed_bytes, self.formats, self.shapes))

    @property
    def expert_bytes(self) -> int:
        return sum(self.matrix_bytes)

    def split(self, packed: Tensor, biases: Tensor | None = None) -> tuple[PackedMatrix, ...]:
        """One expert's matrices.

        packed: uint8 [expert_bytes]
        biases: float32, those of the three matrices side by side
        """
        data, own = packed.split(self.matrix_bytes), self.split_biases(biases)
        parts = zip(data, self.shapes, self.formats, own, strict=True)
        return tuple(PackedMatrix(x, *shape, format, bias) for x, shape, format, bias in parts)

    def split_biases(self, biases: Tensor | None) -> Sequence[Any]:
        """[..., the outputs of all three matrices] to those of each, or None to three of None."""
        sizes = [outputs for outputs, _ in self.shapes]
        return [None] * 3 if biases is None else biases.split(sizes, -1)

    def describe(self, biases: Tensor | None = None) -> list[lib.Expert]:
        """The kernels' view of the experts, with null matrices: a supplier gives their addresses.

        biases: float32 [experts, the outputs of all three matrices]. It must outlive the view.
        """

        def expert(own: Tensor | None) -> lib.Expert:
            parts = zip(self.split_biases(own), self.shapes, self.formats, strict=True)
            gate, up, down = (
                lib.Matrix(0, address(bias), *shape, FORMATS[format])
                for bias, shape, format in parts
            )
            return lib.Expert(gate, up, down, self.activation.describe())

        return [expert(None)] * self.count if biases is None else list(map(expert, biases))


def quantize(weight: Tensor, format: str, out: Tensor | None = None) -> PackedMatrix:
    """Rounds [outputs, inputs] of any 16- or 32-bit float type, into `out` if given.

    format: one of `ROUNDED_FORMATS`
    """
    outputs, inputs = weight.shape
    if out is None:
        out = allocate((packed_bytes(format, (outputs, inputs)),), torch.uint8)
    weight = weight.contiguous()
    storage = DTYPES.index(weight.dtype)
    lib.pack(FORMATS[format], weight.data_ptr(), storage, outputs, inputs, out.data_ptr())
    return PackedMatrix(out, outputs, inputs, format)


def dequantize(matrix: PackedMatrix, rows: Tensor | None = None) -> Tensor:
    """The given rows, or all, as float32 [..., inputs]."""
    rows = torch.arange(matrix.outputs) if rows is None else _checked(rows, matrix.outputs, "row")
    out = torch.empty(*rows.shape, matrix.inputs, dtype=torch.float32)
    lib.unpack(matrix.describe(), rows.data_ptr(), rows.numel(), out.data_ptr())
    return out


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None) -> Tensor:
    """[..., inputs] to [..., outputs]. A call that needs gradients leaves `x` unrounded."""
    bias = matrix.bias if bias is None else bias
    if needs_gradients(x, bias):
        return torch.nn.functional.linear(x, dequantize(matrix).to(x.dtype), bias)
    rows = _floats(x, matrix.inputs)
    if bias is not None:
        matrix = replace(matrix, bias=_floats(bias, matrix.outputs))
    out = rows.new_empty(*x.shape[:-1], matrix.outputs)
    lib.linear(matrix.describe(), address(rows), rows.numel() // matrix.inputs, address(out))
    return out.to(x.dtype)


def apply_gate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """What `Activation` describes, in PyTorch."""
    if activation == SILU:
        return torch.nn.functional.silu(gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    logit = gate * (activation.slope + activation.cubic * gate.square())
    return gate * logit.sigmoid() * (up + activation.shift)


def mix_experts(
    x: Tensor,
    experts: list[tuple[PackedMatrix, ...]],
    chosen: Tensor,
    weights: Tensor,
    activation: Activation = SILU,
) -> Tensor:
    """The weighted sum of down(activation(gate(x), up(x))) over each token's experts.

    x: [tokens, hidden_size]
    experts: the gate, up and down matrices of each, with the shapes and formats of the first
    chosen, weights: [tokens, top_k]
    """
    chosen = _checked_routes(x, len(experts), chosen, weights)
    out = torch.zeros(x.shape, dtype=torch.float32)
    if needs_gradients(x, weights):
        for number in chosen.unique().tolist():
            gate, up, down = experts[number]
            token, slot = (chosen == number).nonzero(as_tuple=True)
            hidden = apply_gate(activation, linear(x[token], gate), linear(x[token], up))
            out.index_add_(0, token, (linear(hidden, down) * weights[token, slot, None]).float())
    else:
        top_k = chosen.shape[1]
        rows, weights = _floats(x, experts[0][0].inputs), _floats(weights, top_k)
        table = [
            lib.Expert(a.describe(), b.describe(), c.describe(), activation.describe())
            for a, b, c in experts
        ]
        lib.add_experts(
            table, address(rows), len(rows), address(chosen), address(weights), top_k, address(out)
        )
    return out.to(x.dtype)


def mix_supplied_experts(
    x: Tensor,
    layout: ExpertLayout,
    biases: Tensor | None,
    supply: Callable[[lib.Mixture], None],
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """`mix_experts` without gradients, for experts that `supply` brings into memory in turn."""
    chosen = _checked_routes(x, layout.count, chosen, weights)
    top_k, out = chosen.shape[1], torch.zeros(x.shape, dtype=torch.float32)
    rows, weights = _floats(x, layout.hidden_size), _floats(weights, top_k)
    routes = address(chosen), address(weights), top_k
    table = layout.describe(biases)
    lib.add_supplied_experts(table, supply, address(rows), len(rows), *routes, address(out))
    return out.to(x.dtype)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _checked_routes(x: Tensor, count: int, chosen: Tensor, weights: Tensor) -> Tensor:
    if x.ndim != 2 or chosen.shape != weights.shape or chosen.shape[:-1] != x.shape[:1]:
        raise FovealError(
            f"experts take [tokens, hidden_size] and two of [tokens, top_k], not "
            f"{list(x.shape)}, {list(chosen.shape)} and {list(weights.shape)}"
        )
    return _checked(chosen, count, "expert")


def _floats(x: Tensor, size: int) -> Tensor:
    if x.shape[-1:] != (size,) or not x.is_cpu:
        raise FovealError(f"expected [..., {size}] on the CPU, not {list(x.shape)} on {x.device}")
    return x.float().resolve_neg().contiguous()


def _checked(numbers: Tensor, count: int, what: str) -> Tensor:
    if numbers.is_floating_point():
        raise TypeError(f"{what} numbers must be integers, not {numbers.dtype}")
    numbers = numbers.to("cpu", torch.long).contiguous()
    if numbers.numel():
        low, high = map(int, numbers.aminmax())
        if low < 0 or high >= count:
            raise IndexError(f"{what} {low if low < 0 else high} is not among the {count}")
    return numbers
