"""Resolves a transformers config into the plain one that models/config.py describes."""

import copy
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foveal.hf.masks import binds
from foveal.models.config import COMMON_FIELDS, ONE_ROPE, UnsupportedError
from foveal.models.families import family_of

_PER_LAYER = {"head_dim", "num_key_value_heads"}


def head_size(config: Any) -> int:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(size)


def sliding_window(config: Any) -> int | None:
    """The window of the layers that have one."""
    layer_types = getattr(config, "layer_types", None)
    slides = layer_types is None or "sliding_attention" in layer_types
    return getattr(config, "sliding_window", None) if slides else None


def rope_kinds(decoder: Any) -> dict[str, tuple[str, str]]:
    """For each set of RoPE frequencies: its type, and how its attributes' names start."""
    if decoder.rotary_emb is None:
        return {}
    kinds = decoder.rotary_emb.rope_type
    if isinstance(kinds, str):
        return {ONE_ROPE: (kinds, "")}
    return {name: (kinds[name], f"{name}_") for name in sorted(kinds)}


def depends_on_length(rope_type: str) -> bool:
    """Whether a RoPE module overwrites its `inv_freq` as it runs."""
    return rope_type == "longrope" or "dynamic" in rope_type


def resolve_config(config: Any) -> dict[str, Any]:
    """All but the `ropes`, which come from the model's own module."""
    family = family_of(config.model_type)
    if varying := (config.per_layer_attributes or set()) - _PER_LAYER:
        raise UnsupportedError(f"its layers differ in {min(varying)}")
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", None
    ) in (True, "all"):
        raise UnsupportedError("attention is not causal")
    fields = ("model_type", *COMMON_FIELDS, *family.fields)
    resolved = {field: copy.deepcopy(getattr(config, field, None)) for field in fields}

    window, layers = sliding_window(config), list(config.per_layer_config)
    uniform = ["sliding_attention" if window else "full_attention"] * len(layers)
    types = list(getattr(config, "layer_types", None) or uniform)
    # transformers' caches follow these two in every family, and its masks only in some.
    if "layer_types" not in family.fields and types != uniform:
        raise UnsupportedError(
            f"its config sets layer_types, which {config.model_type} does not have"
        )
    if "sliding_window" not in family.fields and binds(window, config):
        raise UnsupportedError(
            f"its config sets sliding_window, which {config.model_type} does not have"
        )
    if unknown := set(types) - {"full_attention", "sliding_attention", "linear_attention", "conv"}:
        raise UnsupportedError(f"it has layers of the type {min(unknown)}")
    return resolved | {
        "layer_types": types,
        "sliding_window": window if binds(window, config) else None,
        "head_dims": list(map(head_size, layers)),
        "kv_heads": [layer.num_key_value_heads for layer in layers],
    }


def resolve_rope(decoder: Any, name: str) -> dict[str, Any]:
    """As models/rope.py reads it."""
    rotary, (kind, prefix) = decoder.rotary_emb, rope_kinds(decoder)[name]
    if prefix and depends_on_length(kind):
        raise UnsupportedError(f"the RoPE of its {name} layers is {kind}")
    first = getattr(
        rotary, prefix + ("original_inv_freq" if depends_on_length(kind) else "inv_freq")
    )
    factor = float(getattr(rotary, f"{prefix}attention_scaling"))
    rope = {"frequencies": first.tolist(), "attention_factor": factor}
    if kind == "longrope":
        long_from = rotary.config.rope_parameters["original_max_position_embeddings"] + 1
        frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, seq_len=long_from)
        rope |= {"long_frequencies": frequencies.tolist(), "long_from": long_from}
    return rope
