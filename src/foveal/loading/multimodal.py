"""Checkpoints whose text model has vision or audio towers beside it."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from foveal.hf.native.export import WRAPPERS
from foveal.hf.packed.quantize import Target, targets
from foveal.hf.state import decoder_of
from foveal.host.weights import Weight

_HEAD = "lm_head."


def auto_class(config: PreTrainedConfig) -> Any:
    """What opens a checkpoint as a causal language model, or None if nothing does."""
    if type(config) in AutoModelForCausalLM._model_mapping:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if config.model_type in WRAPPERS else None


def tower_targets(model: Any) -> list[Target]:
    """The modules to be packed that no text passes through."""
    if (inner := _decoder_prefix(model)) is None:
        return []
    return [x for x in targets(model) if not f"{x.path}.".startswith((inner, _HEAD))]


def as_text_model(model: Any, weights: Mapping[str, Weight]) -> Mapping[str, Weight]:
    """Leaves the towers out, and names the rest as a prepared model does."""
    inner = _decoder_prefix(model)
    return _renamed(weights, inner, "model.") if inner else weights


def from_text_model(model: Any, weights: Mapping[str, Weight]) -> Mapping[str, Weight]:
    inner = _decoder_prefix(model)
    return _renamed(weights, "model.", inner) if inner else weights


def _decoder_prefix(model: Any) -> str | None:
    if "text_config" not in model.config.sub_configs:
        return None
    decoder = decoder_of(model)
    return next(f"{path}." for path, module in model.named_modules() if module is decoder)


def _renamed(weights: Mapping[str, Weight], old: str, new: str) -> dict[str, Weight]:
    return {
        name if name.startswith(_HEAD) else new + name.removeprefix(old): weight
        for name, weight in weights.items()
        if name.startswith((old, _HEAD))
    }
