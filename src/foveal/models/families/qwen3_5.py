"""Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

from foveal.models.activation import SILU
from foveal.models.blueprint import Block, Blueprint, DeltaRule, Mixer, Router
from foveal.models.config import Config, UnsupportedError, size_in
from foveal.models.families import llama, qwen3
from foveal.models.families.family import Family

_HEADS = (
    "linear_num_value_heads",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)
FIELDS = (*llama.FIELDS, "layer_types", "linear_conv_kernel_dim", *_HEADS)


def _mixer(config: Config, layer: int) -> Mixer:
    if config["layer_types"][layer] != "linear_attention":
        return qwen3.attention(config, layer, is_gated=True)
    if llama.mlp(config).activation != SILU:
        raise UnsupportedError(f"its convolutions end in {config['hidden_act']}, not SiLU")
    return DeltaRule("linear_attn", *(size_in(config, field) for field in _HEADS))


def _block(config: Config, layer: int) -> Block:
    if "num_experts" not in config:
        return Block(_mixer(config, layer), [llama.mlp(config)])
    gate = Router("mlp.shared_expert_gate", 1, 1, is_sigmoid=True, renormalises=False)
    shared = llama.mlp(config, name="mlp.shared_expert", router=gate)
    return Block(_mixer(config, layer), [qwen3.experts(config, renormalises=True), shared])


def _blueprint(config: Config) -> Blueprint:
    return llama.stack(config, _block, gain_offset=1.0)


QWEN3_5 = Family(_blueprint, FIELDS)
QWEN3_5_MOE = Family(_blueprint, (*FIELDS, *qwen3.EXPERTS, "shared_expert_intermediate_size"))
