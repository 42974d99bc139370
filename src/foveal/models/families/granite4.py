"""Granite 4: a shared MLP beside any experts, Mamba-2 in some layers, and RoPE only if asked."""

import math
from dataclasses import replace
from functools import partial

from foveal.models.activation import SILU
from foveal.models.blueprint import Block, Mixer, StateSpace
from foveal.models.config import ONE_ROPE, Config, UnsupportedError, size_in
from foveal.models.families import granite, llama
from foveal.models.families.family import Family

_HEADS = ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head")
FIELDS = (
    *granite.GRANITEMOE.fields,
    *("layer_types", "position_embedding_type", "shared_intermediate_size", "time_step_limit"),
    *_HEADS,
    *("mamba_d_conv", "mamba_expand", "mamba_conv_bias", "mamba_proj_bias", "mamba_chunk_size"),
)


def _mixer(config: Config, layer: int) -> Mixer:
    if config["layer_types"][layer] != "linear_attention":
        rope = ONE_ROPE if config["position_embedding_type"] == "rope" else None
        return replace(granite.attention(config, layer), rope=rope)
    if llama.mlp(config).activation != SILU:
        raise UnsupportedError(f"its convolutions end in {config['hidden_act']}, not SiLU")
    # transformers applies a limit to prompts but not to single tokens, so it has no one meaning.
    if list(config["time_step_limit"] or ()) != [0, math.inf]:
        raise UnsupportedError(f"its time_step_limit is {config['time_step_limit']}")
    return StateSpace("mamba", *(size_in(config, field) for field in _HEADS))


def _block(config: Config, layer: int) -> Block:
    shared = llama.mlp(config, name="shared_mlp", parts=["input_linear", "output_linear"])
    experts = [granite.experts(config)] if config["num_local_experts"] else []
    return Block(_mixer(config, layer), [*experts, shared])


GRANITE4 = Family(partial(granite.stack, block=_block), FIELDS)
