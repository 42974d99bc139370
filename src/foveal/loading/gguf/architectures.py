"""How each GGUF architecture describes a transformers model. An entry adds a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from foveal.loading.gguf import fields, places
from foveal.loading.gguf.sheet import Fields, Sheet
from foveal.loading.gguf.splitting import SPLITTING_RULES, SplittingRule

_MLP = {"intermediate_size": "feed_forward_length"}
_DENSE = {"expert_count": 0, "expert_used_count": 0}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # A file in which one of these keys is set, and not 0, is of that architecture instead.
    variants: Mapping[str, "Architecture"] = field(default_factory=dict)

    # From a config's field to its key, after the architecture's name. All are required.
    sizes: Mapping[str, str] = field(default_factory=lambda: _MLP)
    scales: Mapping[str, str] = field(default_factory=dict)
    # From a config's flag to the start of the tensor names, such as "attn_", whose biases set it.
    bias_flags: Mapping[str, str] = field(default_factory=dict)
    # Gives the fields that take more than a look-up, RoPE's among them.
    other_fields: Callable[[Sheet], Fields] = fields.plain
    epsilon_field: str = "rms_norm_eps"
    # Whether `other_fields` follows a number of KV heads that differs from layer to layer.
    kv_heads_vary: bool = False
    # The values of keys that a file leaves out.
    defaults: Mapping[str, bool | int | float] = field(default_factory=dict)
    # Keys that must have this value, if they are present.
    fixed: Mapping[str, bool | int] = field(default_factory=lambda: _DENSE)
    # Glob patterns of keys that change no result.
    harmless: tuple[str, ...] = ()

    # The names of tensors, where they differ from `places.COMMON`.
    tensors: places.Places = field(default_factory=dict)
    # Whether the converter has reordered the rows of q and k, so that RoPE pairs are neighbours.
    interleaves_rope: bool = False
    # Whether it has added the 1 that transformers adds to the gains of norms as it runs.
    offsets_gains: bool = False

    # From a splitting rule that the converter names by mistake to the original tokenizer's.
    splitting: Mapping[str, SplittingRule] = field(default_factory=dict)
    end_tokens: tuple[str, ...] = ()  # Those that end an answer in this family alone.
    control_tokens: tuple[str, ...] = ()  # Those that the converter marks as ordinary added ones.
    # Whether, in a SentencePiece vocabulary, a chat's markers swallow the white space after them.
    markers_strip: bool = False


_EXPERTS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_SPARSE = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_ATTENTION_BIAS = {"attention_bias": "attn_"}

_MINISTRAL = Architecture("ministral", other_fields=fields.ministral, interleaves_rope=True)
_LLAMA = Architecture(
    "llama", bias_flags={**_ATTENTION_BIAS, "mlp_bias": "ffn_"}, interleaves_rope=True
)
_MISTRAL3 = Architecture(
    "mistral",
    variants={
        "attention.temperature_scale": replace(
            _MINISTRAL, model_type="ministral3", other_fields=fields.ministral3
        ),
        "attention.sliding_window": _MINISTRAL,
    },
    other_fields=fields.mistral3,
    harmless=("attention.temperature_scale",),  # It is 0.
    interleaves_rope=True,
)

_GRANITE = replace(
    _LLAMA,
    model_type="granite",
    scales={
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    fixed={**_DENSE, "rope.scaling.finetuned": True},  # In Granite, false turns RoPE off.
    # Dense Granite 4.0 keeps the sizes of layers that it does not have.
    harmless=("ssm.*", "expert_shared_feed_forward_length"),
    splitting={"refact": SPLITTING_RULES["gpt-2"]},  # Granite 3 does not cut at each digit.
)
_GRANITE4 = replace(
    _GRANITE,
    model_type="granitemoehybrid",
    bias_flags={**_ATTENTION_BIAS, "mamba_conv_bias": "ssm_conv1d", "mamba_proj_bias": "ssm_in"},
    other_fields=fields.granite4,
    kv_heads_vary=True,
    fixed=_DENSE,
    tensors=places.GRANITE4,
)
_GRANITE4_MOE = replace(_GRANITE4, sizes=_MLP | _EXPERTS, fixed={}, tensors=places.GRANITE4_MOE)
_GRANITEMOE = replace(
    _GRANITE,
    model_type="granitemoe",
    variants={"expert_shared_feed_forward_length": _GRANITE4_MOE},
    sizes=_MLP | _EXPERTS,
    bias_flags=_ATTENTION_BIAS,
    fixed={"rope.scaling.finetuned": True},
)

_GEMMA2 = Architecture(
    "gemma2",
    other_fields=fields.gemma2,
    defaults={
        "attention.sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    tensors=places.SANDWICH,
    offsets_gains=True,
    end_tokens=("<eos>", "<end_of_turn>"),
)
_GEMMA4 = Architecture(
    "gemma4_text",
    sizes={},
    other_fields=fields.gemma4,
    kv_heads_vary=True,
    fixed={},
    tensors=places.GEMMA4,
    end_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    control_tokens=(
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
        *("<|tool_response>", "<tool_response|>", '<|"|>'),
    ),
)

_LFM2 = Architecture(
    "lfm2",
    sizes={**_MLP, "conv_L_cache": "shortconv.l_cache"},
    bias_flags={"conv_bias": "shortconv."},
    other_fields=fields.lfm2,
    epsilon_field="norm_eps",
    kv_heads_vary=True,
    tensors=places.LFM2,
)
_LFM2_MOE = replace(
    _LFM2,
    model_type="lfm2_moe",
    sizes={**_LFM2.sizes, **_SPARSE},
    bias_flags={**_LFM2.bias_flags, "use_expert_bias": "exp_probs_b"},
    other_fields=fields.lfm2_moe,
    fixed={"expert_gating_func": 2},  # Sigmoids.
)

_DELTA = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_QWEN3_5 = Architecture(
    "qwen3_5_text",
    sizes=_MLP | _DELTA,
    bias_flags=_ATTENTION_BIAS,
    other_fields=fields.qwen3_5,
    harmless=("rope.dimension_sections",),  # A text has one position on all of these axes.
    tensors=places.QWEN3_5,
    offsets_gains=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    model_type="qwen3_5_moe_text",
    sizes=_DELTA
    | _SPARSE
    | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
    fixed={},
    harmless=(*_QWEN3_5.harmless, "feed_forward_length"),
)

# By `general.architecture`. Mistral and Ministral are "llama" there.
ARCHITECTURES = {
    "gemma2": _GEMMA2,
    "gemma3": replace(_GEMMA2, model_type="gemma3_text", other_fields=fields.gemma3, defaults={}),
    "gemma4": _GEMMA4,
    "gpt-oss": Architecture(
        "gpt_oss",
        sizes={"intermediate_size": "expert_feed_forward_length", **_EXPERTS},
        other_fields=fields.gpt_oss,
        defaults={"rope.scaling.yarn_truncate": False},  # Early converters dropped it.
        fixed={},
        harmless=("feed_forward_length",),
        tensors=places.GPT_OSS,
        end_tokens=("<|return|>", "<|call|>"),
    ),
    "granite": _GRANITE,
    "granitehybrid": replace(_GRANITE4, variants={"expert_count": _GRANITE4_MOE}),
    "granitemoe": _GRANITEMOE,
    "lfm2": _LFM2,
    "lfm2moe": _LFM2_MOE,
    "llama": replace(_LLAMA, variants={"attention.sliding_window": _MINISTRAL}),
    "mistral3": _MISTRAL3,
    "olmo2": Architecture("olmo2", bias_flags=_ATTENTION_BIAS, tensors=places.SANDWICH),
    "phi3": Architecture(
        "phi3",
        other_fields=fields.phi3,
        tensors=places.PHI3,
        end_tokens=("<|end|>",),
        markers_strip=True,
    ),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", bias_flags=_ATTENTION_BIAS),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5_MOE,
    "qwen3moe": Architecture(
        "qwen3_moe",
        sizes=_MLP | _SPARSE,
        bias_flags=_ATTENTION_BIAS,
        other_fields=fields.qwen3_moe,
        fixed={"expert_shared_feed_forward_length": 0},
    ),
    "smollm3": replace(
        _LLAMA,
        model_type="smollm3",
        other_fields=fields.smollm3,
        splitting={"smaug-bpe": replace(SPLITTING_RULES["llama-bpe"], add_bos=False)},
    ),
}
