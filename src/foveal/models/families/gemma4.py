"""Gemma 4: Gemma 3's blocks, with normed values and plain gains.

The small models give each layer its own embedding of a token, and their last layers read earlier
layers' keys. The mixture has experts beside each dense MLP.
"""

from dataclasses import replace

from foveal.models.blueprint import Block, Blueprint, LayerEmbedding, LayerInput, Mlp, Router
from foveal.models.config import Config, UnsupportedError, size_in
from foveal.models.families import gemma
from foveal.models.families.family import Family

FIELDS = (
    *(*gemma.FIELDS, "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"),
    *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
)


def _source(config: Config, layer: int) -> int | None:
    """A sharing layer reads the last layer of its own type that has keys."""
    types = config["layer_types"]
    first_sharing = len(types) - (config["num_kv_shared_layers"] or 0)
    if layer < first_sharing:
        return None
    sources = [n for n in range(first_sharing) if types[n] == types[layer]]
    if not sources:
        raise UnsupportedError(f"layer {layer} reads the keys of another model")
    return sources[-1]


def _feed_forward(config: Config) -> list[Mlp]:
    dense = gemma.mlp(config)
    if not config["enable_moe_block"]:
        return [dense]
    router = Router(
        "router.proj",
        size_in(config, "num_experts"),
        size_in(config, "top_k_experts"),
        expert_scales="router.per_expert_scale",
        gains="router.scale",
        logit_scale=size_in(config, "hidden_size") ** -0.5,
    )
    experts = replace(
        dense, name="experts", router=router, input_norm="pre_feedforward_layernorm_2"
    )
    return [
        replace(dense, output_norm="post_feedforward_layernorm_1"),
        replace(experts, output_norm="post_feedforward_layernorm_2"),
    ]


def _block(config: Config, layer: int) -> Block:
    is_global = config["layer_types"][layer] != "sliding_attention"
    mixer = gemma.normed_attention(
        config,
        layer,
        scale=1.0,
        norms_values=True,
        keys_are_values=bool(config["attention_k_eq_v"]) and is_global,
        source=_source(config, layer),
    )
    block = replace(gemma.sandwich(mixer, _feed_forward(config)), output_scale="layer_scalar")
    if not config["hidden_size_per_layer_input"]:
        return block
    names = "per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"
    return replace(block, layer_input=LayerInput(*names, gemma.mlp(config).activation))


def _blueprint(config: Config) -> Blueprint:
    if not config["hidden_size_per_layer_input"]:
        return gemma.stack(config, _block)
    names = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
    embedding = LayerEmbedding(size_in(config, "hidden_size_per_layer_input"), *names)
    return gemma.stack(config, _block, layer_embedding=embedding)


GEMMA4 = Family(_blueprint, FIELDS)
