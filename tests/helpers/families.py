"""A tiny model of each native family, and of each option that its blocks must follow."""

import torch

from foveal.models.families import FAMILIES

from helpers.models import EXPERTS, HYBRID, MIXED, SHARING, tiny

YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}
SCALED = {"residual_multiplier": 0.4, "embedding_multiplier": 1.7, "logits_scaling": 0.9}
_ODD = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 36, "head_dim": 24}
_SPARSE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = HYBRID | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 80,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
_MAMBA = SCALED | {
    "layer_types": ["linear_attention", "full_attention"],
    "attention_multiplier": 0.3,
    "shared_intermediate_size": 32,
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
_GEMMA4 = SHARING | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_NO_TABLE = {"vocab_size_per_layer_input": ..., "hidden_size_per_layer_input": ...}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
_GROWTH = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 20}

# What a family's tiny model needs beyond `tiny`'s settings.
SETTINGS = {
    "gemma2": {"final_logit_softcapping": 3.0},
    "gemma4_text": _GEMMA4 | {"use_double_wide_mlp": True},
    "gemma4_unified_text": _GEMMA4 | _NO_TABLE,
    "gpt_oss": {"swiglu_limit": 1.5},
    "granitemoehybrid": _MAMBA | EXPERTS,
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 32},
    "lfm2_moe": _CONVOLUTIONS | _SPARSE | {"num_dense_layers": 1, "routed_scaling_factor": 1.3},
    "ministral": MIXED,
    "ministral3": {"rope_parameters": YARN["rope_parameters"] | _GROWTH | {"factor": 409.6}},
    "qwen3_5_moe_text": _DELTA | _SPARSE | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _DELTA,
    "qwen3_moe": _SPARSE | {"norm_topk_prob": True},
    "smollm3": {"no_rope_layer_interval": 2},
}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "biases and odd sizes": ("llama", {**_ODD, "vocab_size": 131}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "yarn": ("llama", YARN),
    "scaled mixture": ("granitemoe", SCALED),
    "windows alone": ("mistral", {"sliding_window": 140}),
    "partial rope": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 24}),
    "dense and sparse": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "dense granite 4": (
        "granitemoehybrid",
        {
            "layer_types": ["full_attention"] * 2,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
        },
    ),
    "mamba with biases": (
        "granitemoehybrid",
        {"layer_types": ["full_attention", "linear_attention"], "mamba_proj_bias": True},
    ),
    "plain sigmoids": (
        "lfm2_moe",
        {"conv_bias": True, "use_expert_bias": False, "norm_topk_prob": False},
    ),
    "gemma 4 mixture": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
}
# One for each kind of cache that forgets, or that another layer reads.
FORGETFUL = ("gpt_oss", "windows alone", "gemma4_text", "lfm2", "qwen3_5_text", "granitemoehybrid")


def varied(variant="llama", **changes):
    """Gains start as ones and biases as zeros, which would hide their loss."""
    family, settings = VARIANTS.get(variant, (variant, {}))
    model = tiny(family, **SETTINGS.get(family, {}) | settings | changes)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # At first, states would forget within a token or two.
            tensor.uniform_(-5, 1)
        elif tensor.ndim == 1 or name.endswith("_bias"):
            tensor += 0.2 * torch.randn_like(tensor)
    return model
