"""Sorts out the options in a config that its family does not follow."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, cache_utils, masking_utils

from foveal.models.config import COMMON_FIELDS
from foveal.models.families import family_of

# What `config.py` resolves or checks for every family. RoPE's settings reach the blocks as the
# frequencies that transformers computes from them.
_RESOLVED = (
    *COMMON_FIELDS,
    *("model_type", "head_dim", "num_key_value_heads", "layer_types", "sliding_window"),
    *("per_layer_config", "is_causal", "tie_word_embeddings", "rope_parameters"),
    *("partial_rotary_factor", "original_max_position_embeddings"),
)
# These concern training, generation, or the tools that wrote the file.
_HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*drop(out)?|(.*_)?init(_.*|ializer.*)?|.*_version|router_.*_coef"
    r"|output_(attentions|hidden_states|router_logits|past)|architectures|auto_map|(torch_)?dtype"
    r"|return_dict|id2label|label2id|problem_type|chunk_size_feed_forward|pretraining_tp"
    r"|tokenizer_class|transformers\.js_config|is_llama_config|unsloth_.*|mtp_.*|mamba_ssm_dtype"
    r"|gradient_checkpointing|num_logits_to_keep"
)
# Publishers' configs state these, though there is no other choice.
_AS_ALWAYS = {
    "attn_output_gate": True,
    "block_use_swiglu": True,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "lm_head_bias": False,
    "mlp_only_layers": [],
    "normalization_function": "rmsnorm",
    "rope_interleaved": False,
    "use_mrope": False,
    "use_pos_enc": True,
}
# Their second names for what another option says.
_REPEATED = {
    *("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "theta"),
    *("experts_per_token", "initial_context_length", "expert_intermediate_size"),
    *("full_attention_interval", "sliding_window_pattern", "max_window_layers"),
}


def options_for_transformers(decoder: Any) -> list[str]:
    """Those that transformers may act on, and the blocks would not."""
    return [name for name, is_read in _unknown_options(decoder) if is_read]


def unapplied_options(decoder: Any) -> list[str]:
    """Those that transformers never reads, so that running the model through it changes nothing."""
    return [name for name, is_read in _unknown_options(decoder) if not is_read]


def _unknown_options(decoder: Any) -> Iterator[tuple[str, bool]]:
    """Each with whether transformers declares it, or names it in the code that runs the model."""
    config = decoder.config
    known = {*_RESOLVED, *family_of(config.model_type).fields, *vars(GenerationConfig())}
    known |= {config.attribute_map.get(name, name) for name in known}
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    modules = inspect.getmodule(type(decoder)), masking_utils, cache_utils
    for name, value in PreTrainedConfig.to_dict(config).items():
        # An option that a later transformers adds leaves earlier models as they were by default.
        if name in known or value == declared.get(name) or _HARMLESS.fullmatch(name):
            continue
        is_read = name in declared or any(name in _options_named_in(x) for x in modules)
        if is_read or not (name in _REPEATED or value == _AS_ALWAYS.get(name)):
            yield name, is_read


@cache
def _options_named_in(module: ModuleType) -> set[str]:
    """As in `config.name` and `getattr(config, "name")`."""
    return set(re.findall(r"config(?:\.|,\s*[\"'])(\w+)", inspect.getsource(module)))
