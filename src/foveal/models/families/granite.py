"""Granite 3: Llama with its scales given by the config, and in its mixtures, experts."""

from collections.abc import Callable
from functools import partial

from foveal.models.blueprint import Attention, Block, Blueprint, Mlp, Router
from foveal.models.config import Config, number_in, size_in
from foveal.models.families import llama
from foveal.models.families.family import Family

_SCALES = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


def attention(config: Config, layer: int) -> Attention:
    return llama.attention(config, layer, scale=number_in(config, "attention_multiplier"))


def experts(config: Config) -> Mlp:
    count, top_k = size_in(config, "num_local_experts"), size_in(config, "num_experts_per_tok")
    router = Router("block_sparse_moe.router", count, top_k)
    return llama.mlp(config, name="block_sparse_moe.experts", router=router)


def stack(config: Config, block: Callable[[Config, int], Block]) -> Blueprint:
    return llama.stack(
        config,
        block,
        embedding_multiplier=number_in(config, "embedding_multiplier"),
        residual_multiplier=number_in(config, "residual_multiplier"),
        logits_divisor=number_in(config, "logits_scaling"),
    )


def _block(config: Config, layer: int) -> Block:
    mlp = experts(config) if "num_local_experts" in config else llama.mlp(config)
    return Block(attention(config, layer), [mlp])


GRANITE = Family(partial(stack, block=_block), (*llama.FIELDS, *_SCALES))
GRANITEMOE = Family(
    GRANITE.blueprint, (*GRANITE.fields, "num_local_experts", "num_experts_per_tok")
)
