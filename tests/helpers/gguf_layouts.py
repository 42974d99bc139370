"""The keys and tensors that llama.cpp's converter gives each family. It uses none of Foveal."""

import re

import gguf
import numpy as np

_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "lfm2_moe": "lfm2moe",
    "ministral": "llama",
    "ministral3": "mistral3",
    "mistral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
_COPIED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.rope_pattern": "no_rope_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size shared_expert_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "mamba_d_state linear_key_head_dim",
    "ssm.group_count": "mamba_n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_n_heads linear_num_value_heads",
}
# From the ends of transformers' names to those that the `gguf` package looks up.
_RENAMED = {
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    "dt_bias": "dt_proj.bias",
    "expert_bias": "expert_bias.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
}


def architecture_of(config):
    if config.model_type == "granitemoehybrid" and "linear_attention" not in config.layer_types:
        return "granitemoe" if config.num_local_experts else "granite"
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def model_keys(model):
    """Without the architecture's name, and without any scaling of RoPE."""
    config, architecture = model.config, architecture_of(model.config)
    layers, types = list(config.per_layer_config), getattr(config, "layer_types", None)
    keys = {
        key: value
        for key, fields in _COPIED.items()
        for field in fields.split()
        if (value := getattr(config, field, None)) is not None
    }
    keys["attention.key_length"] = keys["attention.value_length"] = head_dim = layers[-1].head_dim
    keys["attention.head_count_kv"] = layers[0].num_key_value_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if "sliding_attention" in config.rope_parameters:
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if config.model_type == "ministral" or architecture in ("gemma3", "gemma4"):
        keys["attention.sliding_window_pattern"] = [x == "sliding_attention" for x in types]
    if config.model_type in ("granitemoehybrid", "lfm2", "lfm2_moe"):
        counts = [config.num_key_value_heads * (x == "full_attention") for x in types]
        keys["attention.head_count_kv"] = counts
    if architecture in ("phi3", "qwen35", "qwen35moe"):
        keys["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])

    if config.model_type == "granitemoehybrid":
        keys["ssm.inner_size"] = config.mamba_expand * config.hidden_size
        keys["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    elif architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = [x == "linear_attention" for x in types]
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
    elif architecture == "lfm2":
        keys["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    elif architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    elif architecture == "gemma4":
        keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        keys["attention.key_length_swa"] = layers[0].head_dim
        keys["feed_forward_length"] = [x.mlp.up_proj.out_features for x in model.model.layers]
    return keys


def stored_tensors(model):
    """Yields each tensor's name in the file, its source, and where in that each value lies."""
    config, architecture = model.config, architecture_of(model.config)
    [number] = [a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        places = _moved(name, np.arange(tensor.numel()).reshape(tensor.shape), config)
        if own := _named_by_hand(name, places, config):
            for stored, part in own.items():
                yield f"blk.{name.split('.')[2]}.{stored}", name, part
            continue
        known = re.sub(f"({'|'.join(_RENAMED)})$", lambda x: _RENAMED[x[0]], name)
        yield names.get_name(known, (".weight", ".bias")), name, places


def stored_vector(name, values, architecture):
    if name.endswith("A_log"):
        return -np.exp(values)
    is_shifted = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
    return values + (is_shifted and name.endswith("norm.weight") and "linear_attn" not in name)


def _named_by_hand(name, x, config):
    ending = "_shexp" if getattr(config, "num_local_experts", 0) else ""
    if config.model_type == "gpt_oss" and ".experts." in name:
        x, last = (x, "bias") if name.endswith("bias") else (x.swapaxes(1, 2), "weight")
        parts = {"down": x} if "down" in name else {"gate": x[:, ::2], "up": x[:, 1::2]}
        return {f"ffn_{part}_exps.{last}": y for part, y in parts.items()}
    if name.endswith("experts.gate_up_proj"):
        if config.model_type == "gemma4_text":
            return {"ffn_gate_up_exps.weight": x}
        gate, up = np.split(x, 2, 1)
        return {"ffn_gate_exps.weight": gate, "ffn_up_exps.weight": up}
    if name.endswith("input_linear.weight"):
        gate, up = np.split(x, 2)
        return {f"ffn_gate{ending}.weight": gate, f"ffn_up{ending}.weight": up}
    if config.model_type == "qwen3_moe" and (dense := re.search(r"mlp\.(\w+)_proj", name)):
        return {f"ffn_{dense[1]}.weight": x}  # The package knows no dense layer in this family.
    whole = {
        "experts.down_proj": "ffn_down_exps.weight",
        "output_linear.weight": f"ffn_down{ending}.weight",
        "router.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
    }
    return {stored: x for end, stored in whole.items() if name.endswith(end)}


def _moved(name, x, config):
    architecture = architecture_of(config)
    if re.search("llama|granite|smollm3|mistral3", architecture) and re.search("[qk]_proj", name):
        # The two halves of a head become neighbours.
        return x.reshape(-1, 2, config.head_dim // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    if ".conv" in name and x.ndim == 3:
        x = x[:, 0]
    if name.endswith("shared_expert_gate.weight"):
        return x[0]
    if name.endswith(("mamba.A_log", "mamba.D")):
        return x[:, None]
    if name.endswith("mamba.norm.weight"):
        return x.reshape(config.mamba_n_groups, -1)
    if "linear_attn" not in name or "norm" in name:
        return x
    if "out_proj" in name:
        return _tiled(x.T, config).T
    has_keys = "qkv" in name or "conv1d" in name
    start = has_keys * 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return np.concatenate([x[:start], _tiled(x[start:], config)])


def _tiled(x, config):
    """The first value head of each key head, then the second of each, and so on."""
    heads, sharing = np.split(x, config.linear_num_value_heads), config.linear_num_key_heads
    step = len(heads) // sharing
    return np.concatenate([head for first in range(step) for head in heads[first::step]])
