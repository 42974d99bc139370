"""Describes a Llama-family decoder layer to the native kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.nn.int8 import Int8Experts, Int8Linear
from foveal.ops.native import address, lib

# The prefix of each family's class names, by model type.
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "granite": "Granite",
    "granitemoe": "GraniteMoe",
}


class UnsupportedError(Exception):
    """The layer holds something that the kernels would not reproduce."""


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def describe_layer(layer: Any, family: str) -> lib.Layer:
    """The description holds the addresses of the modules' own tensors, and copies nothing."""
    attention = _expect(layer.self_attn, f"{family}Attention")
    if attention.head_dim % 8:
        raise UnsupportedError(f"a head size of {attention.head_dim} is not a multiple of 8")
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    router, top_k = None, 1
    if family == "GraniteMoe":
        mixture = _expect(layer.block_sparse_moe, "GraniteMoeMoE")
        router = _float_matrix(_expect(mixture.router, "GraniteMoeTopKRouter").weight, None)
        experts, top_k = _experts(mixture.experts), mixture.router.top_k
    else:
        mlp = _gated(_expect(layer.mlp, f"{family}MLP"))
        experts = [lib.Expert(*_matrices(mlp.gate_proj, mlp.up_proj, mlp.down_proj))]
    return lib.Layer(
        before_attention=_norm(layer.input_layernorm, family),
        query_norm=_norm(attention.q_norm if family == "Qwen3" else None, family),
        key_norm=_norm(attention.k_norm if family == "Qwen3" else None, family),
        before_experts=_norm(layer.post_attention_layernorm, family),
        qkv=_matrices(*projections),
        output=_matrices(attention.o_proj)[0],
        router=router,
        experts=experts,
        top_k=top_k,
        attention_scale=attention.scaling,
        residual_scale=getattr(layer, "residual_multiplier", 1.0),
    )


def _expect(module: Any, name: str) -> Any:
    kind = type(module)
    if kind.__name__ != name or not kind.__module__.startswith("transformers."):
        raise UnsupportedError(f"{kind.__name__} stands in place of {name}")
    return module


def _gated(block: Any) -> Any:
    if not is_silu(block.act_fn):
        raise UnsupportedError(f"the activation is {type(block.act_fn).__name__}, not SiLU")
    return block


def _floats(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous()):
        return tensor
    raise UnsupportedError(f"a weight is {tensor.dtype} on {tensor.device}, or not contiguous")


def _norm(module: nn.Module | None, family: str) -> lib.Norm:
    if module is None:
        return lib.Norm(0, 0.0)
    norm = _expect(module, f"{family}RMSNorm")
    if len(norm.weight) % 8:
        raise UnsupportedError(f"a width of {len(norm.weight)} is not a multiple of 8")
    return lib.Norm(address(_floats(norm.weight)), norm.variance_epsilon)


def _float_matrix(weight: Tensor, bias: Tensor | None) -> lib.Matrix:
    outputs, inputs = weight.shape
    if inputs % 8:
        raise UnsupportedError(f"a width of {inputs} is not a multiple of 8")
    return lib.Matrix(address(_floats(weight)), address(_floats(bias)), outputs, inputs, False)


def _matrices(*modules: Any) -> list[lib.Matrix]:
    """Of one kind, since they share their rounded inputs."""
    kinds = {type(module) for module in modules}
    if kinds == {Int8Linear}:
        return [module.matrix.describe(_floats(module.bias)) for module in modules]
    if kinds == {nn.Linear}:
        return [_float_matrix(module.weight, module.bias) for module in modules]
    names = " and ".join(sorted(f"{kind.__module__}.{kind.__name__}" for kind in kinds))
    raise UnsupportedError(f"the projections are {names}")


def _experts(block: Any) -> list[lib.Expert]:
    if type(block) is Int8Experts:
        return [lib.Expert(*(matrix.describe() for matrix in expert)) for expert in block.experts]
    _gated(_expect(block, "GraniteMoeExperts"))
    return [
        lib.Expert(*(_float_matrix(weight, None) for weight in (*gate_up.chunk(2), down)))
        for gate_up, down in zip(block.gate_up_proj, block.down_proj, strict=True)
    ]
