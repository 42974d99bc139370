"""SmolLM3: Llama, without RoPE in some layers."""

from functools import partial

from foveal.models.blueprint import Block
from foveal.models.config import ONE_ROPE, Config
from foveal.models.families import llama
from foveal.models.families.family import Family

FIELDS = (*llama.FIELDS, *llama.QWEN_WINDOWS, "no_rope_layers", "no_rope_layer_interval")


def _block(config: Config, layer: int) -> Block:
    rope = ONE_ROPE if config["no_rope_layers"][layer] else None  # Despite the name, 1 means RoPE.
    return Block(llama.attention(config, layer, rope=rope), [llama.mlp(config)])


SMOLLM3 = Family(partial(llama.stack, block=_block), FIELDS)
