"""Ministral 3: Mistral, with queries that grow with their position."""

from functools import partial

from foveal.models.blueprint import Block
from foveal.models.config import Config, number_in, size_in
from foveal.models.families import llama
from foveal.models.families.family import Family


def _block(config: Config, layer: int) -> Block:
    rope = config["rope_parameters"]
    mixer = llama.attention(
        config,
        layer,
        growth=number_in(rope, "llama_4_scaling_beta"),
        growth_period=size_in(rope, "original_max_position_embeddings"),
    )
    return Block(mixer, [llama.mlp(config)])


MINISTRAL3 = Family(partial(llama.stack, block=_block), (*llama.MISTRAL.fields, "rope_parameters"))
