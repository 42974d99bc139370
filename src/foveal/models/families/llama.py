"""Llama, and the families that add only biases or sliding windows: Mistral, Ministral and Qwen2."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foveal.models.activation import activation_named
from foveal.models.blueprint import Attention, Block, Blueprint, Mlp
from foveal.models.config import Config, number_in, size_in
from foveal.models.families.family import Family

FIELDS = ("intermediate_size", "hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias")
WINDOWS = ("sliding_window", "layer_types")  # For a window in some layers only.
QWEN_WINDOWS = (*WINDOWS, "use_sliding_window", "max_window_layers")


def attention(config: Config, layer: int, **changes: Any) -> Attention:
    sizes = {"head_dim": config["head_dims"][layer], "kv_heads": config["kv_heads"][layer]}
    head_dim = size_in(sizes, "head_dim")
    slides = config["layer_types"][layer] == "sliding_attention" and config["sliding_window"]
    plain = Attention(
        size_in(config, "num_attention_heads"),
        size_in(sizes, "kv_heads"),
        head_dim,
        scale=head_dim**-0.5,
        window=size_in(config, "sliding_window") if slides else None,
    )
    return replace(plain, **changes)


def mlp(config: Config, **changes: Any) -> Mlp:
    return Mlp(activation=activation_named(config["hidden_act"]), **changes)


def stack(config: Config, block: Callable[[Config, int], Block], **changes: Any) -> Blueprint:
    """A model of `block(config, layer)` for each layer."""
    blocks = [block(config, layer) for layer in range(size_in(config, "num_hidden_layers"))]
    epsilon = number_in(config, "norm_eps" if "norm_eps" in config else "rms_norm_eps")
    return Blueprint(blocks, epsilon, **changes)


def _block(config: Config, layer: int) -> Block:
    return Block(attention(config, layer), [mlp(config)])


def _blueprint(config: Config) -> Blueprint:
    return stack(config, _block)


LLAMA = Family(_blueprint, FIELDS)
MISTRAL = Family(_blueprint, (*FIELDS, "sliding_window"))
MINISTRAL = Family(_blueprint, (*FIELDS, *WINDOWS))
QWEN2 = Family(_blueprint, (*FIELDS, *QWEN_WINDOWS))
