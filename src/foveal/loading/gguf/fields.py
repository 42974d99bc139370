"""For each family, the fields of its config that take more than a look-up of one key."""

from gguf import GGML_QUANT_SIZES

from foveal.loading.gguf.rope import has_longrope, proportional_rope
from foveal.loading.gguf.sheet import (
    FULL,
    KV_HEADS,
    LINEAR,
    PATTERN,
    SLIDING,
    WINDOW,
    Fields,
    Sheet,
)


def plain(sheet: Sheet) -> Fields:
    if sheet.window():
        raise sheet.keys.refusal(WINDOW, "is not supported in this architecture")
    return {"rope_parameters": sheet.rope()}


def ministral(sheet: Sheet) -> Fields:
    return {"rope_parameters": sheet.rope(), **sheet.windows(0)}


def mistral3(sheet: Sheet) -> Fields:
    if (damping := sheet.keys.get("rope.scaling.yarn_log_multiplier", float, 0.0)) < 0:
        raise sheet.keys.refusal("rope.scaling.yarn_log_multiplier", f"cannot be {damping}")
    return {"rope_parameters": sheet.rope(damping=damping), "sliding_window": sheet.window()}


def ministral3(sheet: Sheet) -> Fields:
    found = mistral3(sheet)
    period = sheet.keys.size("rope.scaling.original_context_length")
    sheet.keys.expect("attention.temperature_length", period)
    found["rope_parameters"] |= {
        "llama_4_scaling_beta": sheet.keys.positive("attention.temperature_scale"),
        "original_max_position_embeddings": period,
    }
    return found


def smollm3(sheet: Sheet) -> Fields:
    turns = [int((n + 1) % 4 > 0) for n in range(sheet.num_layers)]  # Early files do not say.
    if "attention.rope_pattern" in sheet.keys:
        turns = sheet.keys.per_layer("attention.rope_pattern", sheet.num_layers)
    return plain(sheet) | {"no_rope_layers": turns}


def phi3(sheet: Sheet) -> Fields:
    kind = "longrope" if has_longrope(sheet.contents) else "linear"  # Its converter names none.
    context_length = sheet.known["max_position_embeddings"]
    original = sheet.keys.size("rope.scaling.original_context_length", context_length)
    return {
        "rope_parameters": sheet.rope(may_be_partial=True, default_kind=kind),
        "original_max_position_embeddings": original,
        "sliding_window": sheet.window(),
    }


def qwen3_moe(sheet: Sheet) -> Fields:
    dense = [n for n in range(sheet.num_layers) if sheet.has(n, "ffn_down")]
    return plain(sheet) | {"norm_topk_prob": True, "mlp_only_layers": dense}


def qwen3_5(sheet: Sheet) -> Fields:
    keys, layers = sheet.keys, range(sheet.num_layers)
    period = keys.size("full_attention_interval", 4)
    recurs = [(n + 1) % period for n in layers]
    if "attention.recurrent_layers" in keys:
        recurs = keys.per_layer("attention.recurrent_layers", keys.size("block_count"))
    key_heads = sheet.known["linear_num_key_heads"]
    value_heads = key_heads * sheet.quotient("ssm.time_step_rank", key_heads)
    value_dim = sheet.quotient("ssm.inner_size", value_heads)
    # Value heads can go back to transformers' order only if no block of `ssm_out` spans two of
    # them. Otherwise they stay, and each gets its own copy of its key head.
    outputs = [sheet.contents.tensor(f"blk.{n}.ssm_out.weight") for n in layers if recurs[n]]
    can_move = all(value_dim % GGML_QUANT_SIZES[x.type][0] == 0 for x in outputs)
    return {
        "rope_parameters": sheet.rope(may_be_partial=True),
        "layer_types": [LINEAR if recurs[n] else FULL for n in layers],
        "linear_value_head_dim": value_dim,
        "linear_num_key_heads": key_heads if can_move else value_heads,
    }


def gpt_oss(sheet: Sheet) -> Fields:
    return {"rope_parameters": sheet.rope(), **sheet.windows(2)}


def lfm2(sheet: Sheet) -> Fields:
    # The file has the MLP's final width.
    return plain(sheet) | {"layer_types": sheet.mixers("conv"), "block_auto_adjust_ff_dim": False}


def lfm2_moe(sheet: Sheet) -> Fields:
    dense = sheet.keys.get("leading_dense_block_count", int, 0)
    return plain(sheet) | {"layer_types": sheet.mixers("conv"), "num_dense_layers": dense}


def granite4(sheet: Sheet) -> Fields:
    keys, known, types = sheet.keys, sheet.known, sheet.mixers(LINEAR)
    found = plain(sheet) | {
        "layer_types": types,
        "position_embedding_type": "rope"
        if keys.get("rope.scaling.finetuned", bool, True)
        else None,
        "shared_intermediate_size": keys.size(
            "expert_shared_feed_forward_length", known["intermediate_size"]
        ),
        "num_local_experts": known.get("num_local_experts", 0),
        "num_experts_per_tok": known.get("num_experts_per_tok", 0),
    }
    if LINEAR not in types:
        return found | {"mamba_n_heads": 1}  # The config checks it even then.
    groups = keys.size("ssm.group_count")
    heads = groups * sheet.quotient("ssm.time_step_rank", groups)
    return found | {
        "mamba_n_heads": heads,
        "mamba_n_groups": groups,
        "mamba_d_head": sheet.quotient("ssm.inner_size", heads),
        "mamba_expand": sheet.quotient("ssm.inner_size", known["hidden_size"]),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
    }


def gemma2(sheet: Sheet) -> Fields:
    return {
        "rope_parameters": sheet.rope(),
        "attn_logit_softcapping": sheet.cap("attn_logit_softcapping"),
        "final_logit_softcapping": sheet.cap("final_logit_softcapping"),
        "query_pre_attn_scalar": _score_divisor(sheet, layers_of_27b=46),
        **sheet.windows(2),
    }


def gemma3(sheet: Sheet) -> Fields:
    has_windows = sheet.keys.get(WINDOW, int, 0)
    return {
        "rope_parameters": {FULL: sheet.rope(), SLIDING: _local_rope(sheet)},
        "final_logit_softcapping": sheet.cap("final_logit_softcapping"),
        "query_pre_attn_scalar": _score_divisor(sheet, layers_of_27b=62),
        **(sheet.windows(6) if has_windows else {"layer_types": [FULL] * sheet.num_layers}),
    }


def gemma4(sheet: Sheet) -> Fields:
    keys, count = sheet.keys, sheet.num_layers
    windows = sheet.windows(6)
    types = windows["layer_types"]
    if types[-1] != FULL:  # transformers would change it.
        raise keys.refusal(PATTERN, "gives the last layer a window")
    num_sharing = keys.get("attention.shared_kv_layers", int, 0)
    if not 0 <= num_sharing < count or set(types[: count - num_sharing]) != set(types):
        raise keys.refusal("attention.shared_kv_layers", "leaves a layer no keys to read")

    global_dim, local_dim = sheet.known["head_dim"], keys.size("attention.key_length_swa")
    keys.expect("rope.dimension_count", global_dim)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, local_dim)
    kv_heads = keys.per_layer(KV_HEADS, count, sheet.known["num_key_value_heads"])
    if 0 in kv_heads:
        raise keys.refusal(KV_HEADS, "cannot be 0")
    layers = {
        n: {"head_dim": global_dim if x == FULL else local_dim, "num_key_value_heads": kv_heads[n]}
        for n, x in enumerate(types)
    }
    first_global = types.index(FULL)
    global_rope = proportional_rope(keys, sheet.contents, global_dim)
    return {
        **windows,
        **layers[0],
        "per_layer_config": {n: sizes for n, sizes in layers.items() if sizes != layers[0]},
        "rope_parameters": {FULL: global_rope, SLIDING: _local_rope(sheet)},
        "num_kv_shared_layers": num_sharing,
        "attention_k_eq_v": not any(sheet.has(first_global, x) for x in ("attn_v", "attn_qkv")),
        "final_logit_softcapping": sheet.cap("final_logit_softcapping"),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": sheet.known["vocab_size"],
        **_gemma4_feed_forward(sheet, num_sharing),
    }


def _gemma4_feed_forward(sheet: Sheet, num_sharing: int) -> Fields:
    keys = sheet.keys
    widths = keys.per_layer("feed_forward_length", sheet.num_layers)
    narrow = widths[:1] * (sheet.num_layers - num_sharing)
    if not widths[0] or widths not in [narrow + [k * widths[0]] * num_sharing for k in (1, 2)]:
        raise keys.refusal("feed_forward_length", "may only double, in the layers that share keys")
    found = {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]}
    if not keys.get("expert_count", int, 0):
        keys.expect("expert_used_count", 0)
        keys.get("expert_feed_forward_length", int, 0)  # A dense checkpoint may state one.
        return found
    return found | {
        "enable_moe_block": True,
        "num_experts": keys.size("expert_count"),
        "top_k_experts": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def _local_rope(sheet: Sheet) -> Fields:
    return {"rope_type": "default", "rope_theta": sheet.keys.positive("rope.freq_base_swa", 1e4)}


def _score_divisor(sheet: Sheet, layers_of_27b: int) -> int:
    """No key holds it. As in llama.cpp, its depth marks the one size that has its own."""
    known = sheet.known
    if sheet.num_layers == layers_of_27b:
        return int(known["hidden_size"] // known["num_attention_heads"])
    return int(known["head_dim"])
