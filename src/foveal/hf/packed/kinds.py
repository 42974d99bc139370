"""The modules of transformers that a packed module can stand in for, and how they hold weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from foveal.models.activation import SILU, TANH_GELU, Activation
from foveal.ops.packed import ExpertLayout

# An attribute of a linear layer that is still in its checkpoint's FP8: a grid of float32 factors.
FP8_SCALES = "foveal_fp8_scales"
_ACTIVATIONS = {
    "SiLU": SILU,
    "SiLUActivation": SILU,
    "GELUTanh": TANH_GELU,
    "NewGELUActivation": TANH_GELU,
}


def is_plain_matrix(module: nn.Module) -> bool:
    """Whether it only multiplies by its weight or looks rows up, as a packed module would."""
    if isinstance(module, nn.Embedding):
        return (type(module) is nn.Embedding or is_scaled_table(module)) and module.max_norm is None
    return type(module) in (nn.Linear, Conv1D)


def stored_matrix(module: Any) -> Tensor:
    """A view of a plain matrix as [outputs, inputs]."""
    weight: Tensor = module.weight.detach()
    return weight.T if type(module) is Conv1D else weight


def matrix_values(module: Any) -> Tensor:
    """`stored_matrix`, or a float32 copy if it is in FP8."""
    return scaled(stored_matrix(module), vars(module).get(FP8_SCALES))


def scaled(stored: Tensor, scales: Tensor | None) -> Tensor:
    """Multiplies each tile of [outputs, inputs] by its place in a grid of scales, if it has one."""
    if scales is None:
        return stored
    rows, columns = scales.shape
    tiles = stored.float().view(rows, len(stored) // rows, columns, -1)
    return tiles.mul_(scales[:, None, :, None]).view(stored.shape)


def is_scaled_table(module: nn.Module) -> bool:
    """Whether it is an embedding that multiplies its rows by `embed_scale`, as Gemma's do."""
    return (
        type(module).__name__.endswith("ScaledWordEmbedding")
        and hasattr(module, "scalar_embed_scale")
        and module._parameters.keys() == {"weight"}
    )


def table_scale(module: Any) -> Tensor:
    """A scaled table's factor in float32. Its own may have been rounded to 16 bits."""
    return torch.tensor(module.scalar_embed_scale, dtype=torch.float32, device="cpu")


def activation_of(module: Any) -> Activation | None:
    """That of a stack of gated experts with nothing added. None for any other module."""
    if type(module).__name__ == "GptOssExperts":
        return Activation(module.alpha, limit=module.limit, shift=1.0)
    is_usual = (
        getattr(type(module), "_apply_gate", None) is _default_apply_gate
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and getattr(module, "is_concatenated", True)
        and not getattr(module, "is_transposed", True)
    )
    if not is_usual:
        return None
    function = getattr(module, "act_fn", None)
    return SILU if function is nn.functional.silu else _ACTIVATIONS.get(type(function).__name__)


def is_gated_experts(module: nn.Module) -> bool:
    return activation_of(module) is not None


def expert_layout(module: Any, formats: Sequence[str]) -> ExpertLayout:
    """Of gated experts, were their gate, up and down matrices in these formats."""
    activation = activation_of(module)
    assert activation is not None
    count, hidden_size, intermediate_size = expert_stacks(module)[2].shape
    return ExpertLayout(count, hidden_size, intermediate_size, tuple(formats), activation)


def expert_stacks(module: Any) -> tuple[Tensor, ...]:
    """Views of the gate, up and down matrices, each [experts, outputs, inputs]."""
    gate_up, down = module.gate_up_proj.detach(), module.down_proj.detach()
    if module.is_transposed:  # gpt-oss, whose gate and up take turns.
        return gate_up.mT[:, ::2], gate_up.mT[:, 1::2], down.mT
    return *gate_up.chunk(2, 1), down


def expert_biases(module: Any) -> Tensor | None:
    """float32 [experts, the outputs of the gate, the up and the down], if they have biases."""
    if not module.has_bias:
        return None
    gate_up, down = module.gate_up_proj_bias.detach(), module.down_proj_bias.detach()
    return torch.cat([gate_up[:, ::2], gate_up[:, 1::2], down], 1).float()


def interleaved(gate: Tensor, up: Tensor) -> Tensor:
    """Two of [..., outputs] as gpt-oss holds them."""
    return torch.stack([gate, up], -1).flatten(-2)
