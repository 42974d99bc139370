"""Modules with packed weights. Their state dicts hold floats, so a saved model loads anywhere."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from foveal.hf.packed.kinds import interleaved, is_scaled_table, table_scale
from foveal.host.weights import FLOAT_FORMATS
from foveal.ops.experts.file import FiledExperts
from foveal.ops.experts.store import ExpertStore
from foveal.ops.native import lib
from foveal.ops.packed import (
    ExpertLayout,
    PackedMatrix,
    dequantize,
    linear,
    mix_experts,
    mix_supplied_experts,
    needs_gradients,
)

_PIECE = 1 << 20  # The weights of a table that are unpacked at a time.


class FloatWeight(NamedTuple):
    """A float32 tensor that need never be whole in memory."""

    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Tensor]]  # Consecutive slices of its first dimension.

    def whole(self) -> Tensor:
        out, start = torch.empty(self.shape, dtype=torch.float32, device="cpu"), 0
        for piece in self.pieces():
            out[start : start + len(piece)] = piece
            start += len(piece)
        return out


class PackedModule(nn.Module):
    """`label` names the weights of the whole model, such as "int4" for a mix of formats."""

    def __init__(self, label: str, format: str) -> None:
        super().__init__()
        self.label = label
        # Whether it holds, in their checkpoint's type, weights that int8 does not round.
        self.is_unrounded = label == "int8" and format in FLOAT_FORMATS

    def float_weights(self) -> dict[str, FloatWeight]:
        """The dequantised weights, named and shaped as the replaced module had them."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x.whole() for name, x in self.float_weights().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)


class _OneMatrix(PackedModule):
    packed: Tensor

    def __init__(self, matrix: PackedMatrix, label: str, transposed: bool = False) -> None:
        super().__init__(label, matrix.format)
        self.register_buffer("packed", matrix.data, persistent=False)
        self.out_features, self.in_features = matrix.outputs, matrix.inputs
        self.format, self.transposed = matrix.format, transposed

    @property
    def matrix(self) -> PackedMatrix:
        return PackedMatrix(self.packed, self.out_features, self.in_features, self.format)

    @property
    def weight(self) -> Tensor:
        """A float32 copy, for code that reads the weight itself."""
        weight = dequantize(self.matrix)
        return weight.T.contiguous() if self.transposed else weight

    def float_weights(self) -> dict[str, FloatWeight]:
        shape = self.out_features, self.in_features
        if self.transposed:
            return {"weight": FloatWeight(shape[::-1], lambda: iter([self.weight]))}
        rows = torch.arange(shape[0], device="cpu").split(max(_PIECE // shape[1], 1))
        return {"weight": FloatWeight(shape, lambda: (dequantize(self.matrix, x) for x in rows))}

    def extra_repr(self) -> str:
        return f"{self.out_features} x {self.in_features}, {self.format}"


class PackedLinear(_OneMatrix):
    bias: nn.Parameter | None

    def __init__(
        self, matrix: PackedMatrix, bias: nn.Parameter | None, label: str, transposed: bool = False
    ) -> None:
        super().__init__(matrix, label, transposed)
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.matrix, self.bias)


class PackedEmbedding(_OneMatrix):
    def forward(self, ids: Tensor) -> Tensor:
        return dequantize(self.matrix, ids)


class PackedScaledEmbedding(PackedEmbedding):
    embed_scale: Tensor

    def __init__(self, matrix: PackedMatrix, scale: Tensor, label: str) -> None:
        super().__init__(matrix, label)
        self.register_buffer("embed_scale", scale, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class GatedExperts(PackedModule):
    """biases: float32 [experts, the outputs of the gate, the up and the down]. Only gpt-oss has
    them, so with them the state dict is laid out as its own.
    """

    packed_biases: Tensor | None  # As bytes, which a cast of the model leaves alone.

    def __init__(self, layout: ExpertLayout, biases: Tensor | None, label: str) -> None:
        super().__init__(label, layout.formats[0])
        self.layout = layout
        as_bytes = None if biases is None else biases.view(torch.uint8)
        self.register_buffer("packed_biases", as_bytes, persistent=False)

    @property
    def biases(self) -> Tensor | None:
        return None if self.packed_biases is None else self.packed_biases.view(torch.float32)

    def expert_bytes(self, number: int) -> Tensor:
        raise NotImplementedError

    def expert(self, number: int) -> tuple[PackedMatrix, ...]:
        biases = self.biases
        own = None if biases is None else biases[number]
        return self.layout.split(self.expert_bytes(number), own)

    @property
    def experts(self) -> list[tuple[PackedMatrix, ...]]:
        return [self.expert(number) for number in range(self.layout.count)]

    def float_weights(self) -> dict[str, FloatWeight]:
        def stack(of: Callable[..., Tensor], *shape: int) -> FloatWeight:
            numbers = range(self.layout.count)
            return FloatWeight(
                (len(numbers), *shape), lambda: (of(*self.expert(n))[None] for n in numbers)
            )

        hidden, inner, unpack = self.layout.hidden_size, self.layout.intermediate_size, dequantize
        if self.packed_biases is None:
            return {
                "gate_up_proj": stack(
                    lambda gate, up, _: torch.cat([unpack(gate), unpack(up)]), 2 * inner, hidden
                ),
                "down_proj": stack(lambda _, __, down: unpack(down), hidden, inner),
            }
        gates, ups, downs = self.layout.split_biases(self.biases)
        both = interleaved(gates, ups)
        return {
            "gate_up_proj": stack(
                lambda gate, up, _: interleaved(unpack(gate).T, unpack(up).T), hidden, 2 * inner
            ),
            "gate_up_proj_bias": FloatWeight(tuple(both.shape), lambda: iter([both])),
            "down_proj": stack(lambda _, __, down: unpack(down).T, inner, hidden),
            "down_proj_bias": FloatWeight(tuple(downs.shape), lambda: iter([downs])),
        }

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_index.numel() == 0:
            return torch.zeros_like(hidden_states)
        used, chosen = top_k_index.unique(return_inverse=True)  # A step needs few of the many.
        experts = [self.expert(number) for number in used.tolist()]
        return mix_experts(hidden_states, experts, chosen, top_k_weights, self.layout.activation)


class PackedExperts(GatedExperts):
    packed: Tensor  # uint8 [experts, layout.expert_bytes]

    def __init__(
        self, packed: Tensor, layout: ExpertLayout, biases: Tensor | None, label: str
    ) -> None:
        super().__init__(layout, biases, label)
        self.register_buffer("packed", packed, persistent=False)

    def expert_bytes(self, number: int) -> Tensor:
        return self.packed[number]


class OffloadedExperts(GatedExperts):
    """A layer's experts in a file, some of which are in a store that all layers share."""

    def __init__(self, store: ExpertStore, layer: int, biases: Tensor | None, label: str) -> None:
        super().__init__(store.layers[layer].layout, biases, label)
        self.store, self.layer = store, layer

    @property
    def filed(self) -> FiledExperts:
        return self.store.layers[self.layer]

    def supplier(self) -> Callable[[lib.Mixture], None]:
        # Not a bound method: Python could not collect a cycle that led through a native layer.
        return partial(self.store.supply, self.layer)

    def expert_bytes(self, number: int) -> Tensor:
        """A copy from the file, outside the budget, for state dicts and gradients."""
        return self.filed.copy(number)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if top_k_index.numel() == 0 or needs_gradients(hidden_states, top_k_weights):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        return mix_supplied_experts(
            hidden_states, self.layout, self.biases, self.supplier(), top_k_index, top_k_weights
        )


def packed_module(module: Any, matrix: PackedMatrix, label: str) -> nn.Module:
    """What replaces an embedding, an nn.Linear or a Conv1D. It keeps the module's bias or scale."""
    if is_scaled_table(module):
        return PackedScaledEmbedding(matrix, table_scale(module), label).eval()
    if type(module) is nn.Embedding:
        return PackedEmbedding(matrix, label).eval()
    return PackedLinear(matrix, module.bias, label, type(module) is Conv1D).eval()


def forget_ties(model: Any) -> None:
    """Packed modules that are tied share bytes, and `tie_weights` would find no parameters."""
    model._tied_weights_keys, model.all_tied_weights_keys = None, {}


def weight_format(model: nn.Module) -> str:
    """The label of the packed weights if there are any, or else the floating-point type."""
    for module in model.modules():
        if isinstance(module, PackedModule):
            return module.label
    return str(next(model.parameters()).dtype).removeprefix("torch.")
