"""Gemma 2 and 3: a norm on each side of each part, and sliding windows in most layers.

Gemma 2 caps its attention scores. Gemma 3 norms its heads instead, and has a RoPE for each type of
layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from foveal.models.activation import activation_named
from foveal.models.blueprint import Attention, Block, Blueprint, Mlp
from foveal.models.config import Config, cap_in, number_in, size_in
from foveal.models.families import llama
from foveal.models.families.family import Family

FIELDS = (
    *("intermediate_size", "hidden_activation", "rms_norm_eps", "attention_bias"),
    *(*llama.WINDOWS, "final_logit_softcapping", "use_bidirectional_attention"),
)
_SCORES = ("query_pre_attn_scalar", "attn_logit_softcapping")


def normed_attention(config: Config, layer: int, **changes: Any) -> Attention:
    rope = config["layer_types"][layer]
    return llama.attention(
        config, layer, query_norm="q_norm", key_norm="k_norm", rope=rope, **changes
    )


def mlp(config: Config) -> Mlp:
    activation = activation_named(config["hidden_activation"])
    return Mlp(activation=activation, input_norm="pre_feedforward_layernorm")


def sandwich(mixer: Attention, feed_forward: Sequence[Mlp]) -> Block:
    return Block(
        mixer,
        feed_forward,
        mixer_output_norm="post_attention_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    )


def stack(config: Config, block: Callable[[Config, int], Block], **changes: Any) -> Blueprint:
    return llama.stack(
        config,
        block,
        embedding_multiplier=size_in(config, "hidden_size") ** 0.5,
        logits_softcap=cap_in(config, "final_logit_softcapping"),
        **changes,
    )


def _scale(config: Config) -> float:
    return float(number_in(config, "query_pre_attn_scalar") ** -0.5)


def _gemma2_block(config: Config, layer: int) -> Block:
    softcap = cap_in(config, "attn_logit_softcapping")
    mixer = llama.attention(config, layer, scale=_scale(config), softcap=softcap)
    return sandwich(mixer, [mlp(config)])


def _gemma3_block(config: Config, layer: int) -> Block:
    """Its config keeps `attn_logit_softcapping`, which transformers does not apply."""
    return sandwich(normed_attention(config, layer, scale=_scale(config)), [mlp(config)])


GEMMA2 = Family(partial(stack, block=_gemma2_block, gain_offset=1.0), (*FIELDS, *_SCORES))
GEMMA3 = Family(partial(stack, block=_gemma3_block, gain_offset=1.0), GEMMA2.fields)
