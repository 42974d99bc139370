"""gpt-oss: attention sinks, a short window in every other layer, and experts with a clamped GLU."""

from functools import partial

from foveal.models.activation import Activation
from foveal.models.blueprint import Block, Mlp, Router
from foveal.models.config import Config, number_in, size_in
from foveal.models.families import llama
from foveal.models.families.family import Family

_EXPERTS = ("num_local_experts", "num_experts_per_tok")
FIELDS = (*llama.FIELDS, *llama.WINDOWS, *_EXPERTS, "swiglu_alpha", "swiglu_limit")


def _block(config: Config, layer: int) -> Block:
    slope, limit = number_in(config, "swiglu_alpha"), number_in(config, "swiglu_limit")
    experts = Mlp(
        "mlp.experts",
        activation=Activation(slope, limit=limit, shift=1.0),
        router=Router("mlp.router", size_in(config, _EXPERTS[0]), size_in(config, _EXPERTS[1])),
    )
    return Block(llama.attention(config, layer, sinks="sinks"), [experts])


GPT_OSS = Family(partial(llama.stack, block=_block), FIELDS)
