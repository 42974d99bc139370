"""Phi-3 and Phi-4: Mistral with fused matrices."""

from functools import partial

from foveal.models.blueprint import Block
from foveal.models.config import Config
from foveal.models.families import llama
from foveal.models.families.family import Family


def _block(config: Config, layer: int) -> Block:
    return Block(
        llama.attention(config, layer, projections=["qkv_proj"]),
        [llama.mlp(config, parts=["gate_up_proj", "down_proj"])],
    )


PHI3 = Family(partial(llama.stack, block=_block), llama.MISTRAL.fields)
