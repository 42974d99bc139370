"""A loaded transformers model as the config and the weights that `NativeModel` takes."""

from typing import Any

import torch
from torch import nn

from foveal.cache.index import IndexSpec
from foveal.errors import FovealError
from foveal.formats import is_converted
from foveal.hf.hooks.slots import STREAM_HOOKS, has_two_streams, slots_of
from foveal.hf.native.config import rope_kinds, sliding_window
from foveal.hf.native.describe import Description
from foveal.hf.native.plan import HookTables
from foveal.hf.packed.modules import weight_format
from foveal.hf.state import NAME, EnabledState, decoder_of, state_of
from foveal.host.weights import Weight
from foveal.models.building.model import build_model
from foveal.models.config import UnsupportedError
from foveal.models.rope import RopeSets

Exported = tuple[dict[str, Any], dict[str, Weight]]

# Multimodal models that, on text alone, only put a head on their decoder.
WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "lfm2_vl", "mistral3", "qwen3_5", "qwen3_5_moe")


def why_not_native(model: nn.Module) -> str | None:
    """Why `NativeModel` would not compute what this model does, or None if it would."""
    try:
        _export(model)
    except UnsupportedError as error:
        return str(error)
    return None


def export(model: nn.Module) -> Exported:
    """For an enabled model. The weights are views of its tensors, and keep them alive."""
    try:
        return _export(model)
    except UnsupportedError as error:
        raise FovealError(f"this model cannot run natively: {error}") from None


def _export(model: Any) -> Exported:
    decoder: Any = decoder_of(model)
    if slots_of(decoder) and not is_converted(model.config):
        raise UnsupportedError("its attention was replaced, and not by `foveal convert`")
    found = Description(decoder)
    _check_class(model, decoder)
    found.add_ends(decoder, model.lm_head)
    if found.suppliers:
        raise UnsupportedError("its experts are offloaded")
    state = _checked_state(model, decoder)

    config = {**found.config, "weight_format": weight_format(model)}
    if model.config.model_type == "gemma3":  # This wrapper leaves the cap out.
        config["final_logit_softcapping"] = None
    # Beyond these lengths, a window would hide keys and dynamic RoPE would change its frequencies.
    limits = [None if config["sliding_window"] else sliding_window(decoder.config)]
    if any("dynamic" in kind for kind, _ in rope_kinds(decoder).values()):
        limits.append(decoder.rotary_emb.original_max_seq_len)
    if any(limits):
        config["max_length"] = min(filter(None, limits))
    built = build_model(config, found.weights)  # These two check every size.
    RopeSets(config)
    for cache, reason in zip(built.caches, state.reasons, strict=True):
        if reason and isinstance(cache, IndexSpec) and not slots_of(decoder):
            raise UnsupportedError(f"a layer cannot attend through the index: {reason}")
    return config, found.weights


def _check_class(model: Any, decoder: Any) -> None:
    kind, is_wrapper = type(model), model.config.model_type in WRAPPERS
    if not is_wrapper and model.config.model_type != decoder.config.model_type:
        raise UnsupportedError(f"{model.config.model_type} has no native layer")
    ending = "ForConditionalGeneration" if is_wrapper else "ForCausalLM"
    if not (kind.__name__.endswith(ending) and kind.__module__.startswith("transformers.")):
        raise UnsupportedError(f"{kind.__name__} is not one of transformers' language models")


def _checked_state(model: nn.Module, decoder: Any) -> EnabledState:
    """Refuses what has been set up around the weights, and `NativeModel` would leave out."""
    if (state := state_of(decoder)) is None:
        raise UnsupportedError("the model is not enabled")
    slots = slots_of(decoder)  # These attend in their own way, and `enable` leaves them alone.
    if not slots and not state.is_switched:
        raise UnsupportedError(f"no layer attends through the index: {state.reasons[0]}")
    if not slots and decoder.config._attn_implementation != NAME:
        raise UnsupportedError(f"attention was switched to {decoder.config._attn_implementation}")
    if getattr(model, "logits_scaling", None) not in (
        None,
        vars(model.config).get("logits_scaling"),
    ):
        raise UnsupportedError("logits_scaling is not what the config says")
    if decoder.training:
        raise UnsupportedError("the model is in training mode")
    if state.cache_dtype not in (None, torch.float16):
        raise UnsupportedError(f"its cache_dtype is {state.cache_dtype}")
    if state.lookahead is not None:
        raise UnsupportedError("it prefetches its cache's rows")
    own = len(state.hooks) + (STREAM_HOOKS if has_two_streams(model) else 0)
    if len(HookTables(model.modules()).hooks()) > own:
        raise UnsupportedError("a module has a hook")
    return state
