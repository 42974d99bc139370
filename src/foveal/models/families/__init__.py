"""The families that run in C++. Each file maps a config to a blueprint of blocks."""

from foveal.models import converted
from foveal.models.blueprint import Blueprint
from foveal.models.config import Config, UnsupportedError, size_in
from foveal.models.families import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    granite4,
    lfm2,
    llama,
    ministral3,
    olmo2,
    phi3,
    qwen3,
    qwen3_5,
    smollm3,
)
from foveal.models.families.family import Family

# By model type. An entry here enrols a family in the shared test against transformers.
FAMILIES = {
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITEMOE,
    "granitemoehybrid": granite4.GRANITE4,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "llama": llama.LLAMA,
    "ministral": llama.MINISTRAL,
    "ministral3": ministral3.MINISTRAL3,
    "mistral": llama.MISTRAL,
    "olmo2": olmo2.OLMO2,
    "phi3": phi3.PHI3,
    "qwen2": llama.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen3.QWEN3_MOE,
    "smollm3": smollm3.SMOLLM3,
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(f"{model_type} has no native layer")
    return FAMILIES[model_type]


def blueprint_of(config: Config) -> Blueprint:
    family, layers = family_of(config.get("model_type")), size_in(config, "num_hidden_layers")
    for field in ("layer_types", "head_dims", "kv_heads"):
        if not isinstance(config.get(field), list) or len(config[field]) != layers:
            raise UnsupportedError(f"the config's {field} are not one for each of {layers} layers")
    blueprint = family.blueprint(config)
    if converted.FIELD in config:
        return converted.with_converted(blueprint, config[converted.FIELD])
    return blueprint
