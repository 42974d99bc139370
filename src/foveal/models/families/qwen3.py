"""Qwen3: Llama with a norm on each query head and key head, and in its mixtures, experts."""

from functools import partial

from foveal.models.blueprint import Block, Mlp, Router
from foveal.models.config import Config, size_in
from foveal.models.families import llama
from foveal.models.families.family import Family

EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_SPARSITY = ("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")

attention = partial(llama.attention, query_norm="q_norm", key_norm="k_norm")


def experts(config: Config, renormalises: bool) -> Mlp:
    count, top_k = size_in(config, "num_experts"), size_in(config, "num_experts_per_tok")
    router = Router("mlp.gate", count, top_k, renormalises=renormalises)
    return llama.mlp(config, name="mlp.experts", router=router)


def _block(config: Config, layer: int) -> Block:
    is_sparse = (
        config.get("num_experts")
        and layer not in config["mlp_only_layers"]
        and (layer + 1) % size_in(config, "decoder_sparse_step") == 0
    )
    mlp = experts(config, bool(config["norm_topk_prob"])) if is_sparse else llama.mlp(config)
    return Block(attention(config, layer), [mlp])


QWEN3 = Family(partial(llama.stack, block=_block), llama.QWEN2.fields)
QWEN3_MOE = Family(
    QWEN3.blueprint, (*llama.MISTRAL.fields, "use_sliding_window", *EXPERTS, *_SPARSITY)
)
