"""LFM2: a short gated convolution in most layers. Its mixtures score experts by sigmoids."""

from functools import partial

from foveal.models.blueprint import Block, Mixer, Mlp, Router, ShortConvolution
from foveal.models.config import Config, number_in, size_in
from foveal.models.families import llama, qwen3
from foveal.models.families.family import Family

FIELDS = ("intermediate_size", "norm_eps", "layer_types", "conv_bias", "conv_L_cache")
_WIDTH = ("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of")
_ROUTING = ("num_dense_layers", "use_expert_bias", "norm_topk_prob", "routed_scaling_factor")


def _mixer(config: Config, layer: int) -> Mixer:
    if config["layer_types"][layer] == "conv":
        return ShortConvolution("conv")
    return llama.attention(
        config, layer, output="out_proj", query_norm="q_layernorm", key_norm="k_layernorm"
    )


def _mlp(config: Config, layer: int) -> Mlp:
    if "num_experts" not in config or layer < config["num_dense_layers"]:
        return Mlp("feed_forward", ["w1", "w3", "w2"], input_norm="ffn_norm")
    router = Router(
        "feed_forward.gate",
        size_in(config, "num_experts"),
        size_in(config, "num_experts_per_tok"),
        is_sigmoid=True,
        renormalises=bool(config["norm_topk_prob"]),
        scale=number_in(config, "routed_scaling_factor"),
        choice_biases="feed_forward.expert_bias" if config["use_expert_bias"] else None,
    )
    return Mlp("feed_forward.experts", router=router, input_norm="ffn_norm")


def _block(config: Config, layer: int) -> Block:
    return Block(_mixer(config, layer), [_mlp(config, layer)], input_norm="operator_norm")


_blueprint = partial(llama.stack, block=_block, final_norm="embedding_norm")

LFM2 = Family(_blueprint, (*FIELDS, *_WIDTH, "full_attn_idxs"))
LFM2_MOE = Family(_blueprint, (*FIELDS, *qwen3.EXPERTS, *_ROUTING))
