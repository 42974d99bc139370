"""Tiny random models."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import foveal

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 128

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112},
    "qwen3": {"num_key_value_heads": 6},
    "phi3": {},
    "gemma2": {**MIXED, "attn_logit_softcapping": 5.0},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 9},
    "granite": {
        "attention_multiplier": 0.2,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 3.0,
    },
    "granitemoe": {**EXPERTS, "attention_multiplier": 0.3},
    "gpt_oss": {**MIXED, **EXPERTS},
}
NO_GQA = {"head_dim": ..., "num_key_value_heads": ...}
LATENT = {
    **NO_GQA,
    "num_key_value_heads": 6,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
SHARING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
    "sliding_window": 24,
}
LONGROPE = {
    "original_max_position_embeddings": 600,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}
# One of each kind of cache layer.
CACHES = {
    "index": ("llama", {}),
    "padded index": ("llama", {"head_dim": 24}),
    "sliding": ("gemma3_text", {}),
    "wide sliding": ("mistral", {"sliding_window": 700}),
    "linear": ("qwen3_5_text", HYBRID),
    "shared": ("gemma4_text", SHARING),
    "latent": ("deepseek_v3", LATENT),
}


def tiny(family="llama", **changes):
    """An eager model whose weights are large enough to make its attention uneven."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        **FAMILIES.get(family, {}),
        **changes,
    }
    config = AutoConfig.for_model(family, **{k: v for k, v in settings.items() if v != ...})
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def enabled(model, threshold=0.0):
    """A copy that differs from the model only by the threshold."""
    return foveal.enable(copy.deepcopy(model), threshold=threshold, cache_dtype=torch.float32)


def tokens(length, batch=1):
    return torch.randint(2, VOCAB, (batch, length))


def stepwise(model, ids, stops):
    """The logits of `ids`, fed through one cache in pieces that end at `stops`."""
    cache, logits, start = None, [], 0
    for stop in stops:
        out = model(ids[:, start:stop], cache=cache, use_cache=True)
        cache, start = out.cache, stop
        logits.append(out.logits)
    return torch.cat(logits, 1)


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def divergence(logits, expected):
    """Mean KL from the expected distributions."""
    ours, theirs = logits.double().log_softmax(-1), expected.double().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def watch_tokens(model):
    """A list that gains each token that passes through the model from now on."""
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs[0][0].tolist())
    )
    return seen
