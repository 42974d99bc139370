"""OLMo 2: norms come after each part of a block, and span all heads of the queries and keys."""

from functools import partial

from foveal.models.blueprint import Block
from foveal.models.config import Config
from foveal.models.families import llama
from foveal.models.families.family import Family


def _block(config: Config, layer: int) -> Block:
    return Block(
        llama.attention(
            config, layer, query_norm="q_norm", key_norm="k_norm", norms_span_heads=True
        ),
        [llama.mlp(config, input_norm=None)],
        input_norm=None,
        mixer_output_norm="post_attention_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    )


OLMO2 = Family(partial(llama.stack, block=_block), llama.FIELDS)
