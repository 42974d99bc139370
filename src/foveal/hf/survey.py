"""Finds the layers that the index can serve, by passing two tokens through the model.

The configuration is not enough: some models apply their window only through the mask, and some
change or share their keys between the cache and attention.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, LinearAttentionCacheLayerMixin

from foveal.hf.attention import SCORE_RULES, Result, is_causal
from foveal.hf.caching.layers import holds_every_key
from foveal.hf.hooks.sharing import switched
from foveal.hf.hooks.slots import slots_of
from foveal.hf.masks import binds, build_mask
from foveal.ops.backends import has_score_rules, why_no_kernels
from foveal.ops.native import lib
from foveal.ops.storage import DTYPES

_NAME = "foveal_survey"
_RULES = {"sliding_window": "sliding window", "softcap": "soft cap", "s_aux": "attention sinks"}
_LINEAR = "linear attention"
_NO_CACHE = "the layer does not hand its cache to attention"
_CALLS = "the layer makes {} calls that Foveal can see to the attention interface"
_SUPPORTED_OPTIONS = {"dropout", "scaling", "position_ids"}


@dataclass
class _Call:
    module: nn.Module
    key: Tensor
    value: Tensor
    mask: Tensor | None
    kwargs: dict[str, Any]


class _WatchedLayer(DynamicLayer):
    """A cache layer that adds itself to the attention call's keywords, as `IndexLayer` does."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **options: Any) -> Any:
        if (call := options.get("kwargs")) is not None:
            call["foveal_watched"] = self
        return super().update(key_states, value_states)


def _record(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> Result:
    """An attention function that notes its arguments and returns zeros."""
    kwargs.pop("foveal_calls", []).append(_Call(module, key, value, attention_mask, kwargs))
    batch, heads, queries, _ = query.shape
    return query.new_zeros(batch, queries, heads, value.shape[-1]), None


AttentionInterface.register(_NAME, _record)
AttentionMaskInterface.register(_NAME, build_mask)


@contextmanager
def _surveying(decoder: PreTrainedModel) -> Iterator[None]:
    training = [module for module in decoder.modules() if module.training]
    try:
        with switched(decoder.eval(), _NAME), torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


class Survey(NamedTuple):
    reasons: list[str | None]  # For each layer, why the index cannot serve it, or None.
    sources: dict[int, int]  # For each layer that is served by an earlier one's index, that layer.


def survey(decoder: PreTrainedModel) -> Survey:
    """It switches attention while it runs. If other threads may call the model, pass a replica."""
    count = getattr(decoder.config.get_text_config(decoder=True), "num_hidden_layers", 1)
    if slots := slots_of(decoder):
        return Survey([f"converted to {type(slot.layer).__name__}" for slot in slots], {})
    if decoder.dtype not in DTYPES:
        return Survey([f"the model computes in {decoder.dtype}"] * count, {})
    if reason := why_no_kernels(decoder.device):
        return Survey([reason] * count, {})
    if not decoder._can_set_attn_implementation():
        return Survey(["the model does not use transformers' attention interface"] * count, {})
    calls: list[_Call] = []
    with _surveying(decoder):
        try:
            cache = DynamicCache(config=decoder.config)
            cache.layers = [
                _WatchedLayer() if holds_every_key(layer, decoder.config) else layer
                for layer in cache.layers
            ]
            tokens = torch.zeros(1, 2, dtype=torch.long, device=decoder.device)
            decoder(input_ids=tokens, cache=cache, use_cache=True, foveal_calls=calls)
        except Exception as error:  # After any failure, the model's own attention still works.
            reason = f"the model failed under a custom attention function: {error!r}"
            return Survey([reason] * count, {})
    reasons = [_reason(number, layer, calls) for number, layer in enumerate(cache.layers)]
    return Survey(reasons, _share(reasons, cache.layers, calls))


def _share(reasons: list[str | None], layers: list[Any], calls: list[_Call]) -> dict[int, int]:
    """Settles the `reasons` of layers that use the same keys: one index serves all, or none."""
    sources: dict[int, int] = {}
    for number, layer in enumerate(layers):
        readers = [
            getattr(call.module, "layer_idx", number)
            for call in calls
            if reasons[number] is None and call.key is layer.keys
        ][1:]
        values = [call.value for call in calls if readers and call.key is layer.keys]
        if all(x is layer.values for x in values) and all(
            reasons[n : n + 1] == [_NO_CACHE] for n in readers
        ):
            sources |= dict.fromkeys(readers, number)
        else:
            reasons[number] = "other layers share this layer's keys"
    for number in sources:
        reasons[number] = None
    return sources


def why_unseen(reasons: list[str | None]) -> str | None:
    """From `survey`'s reasons: why the model's attention cannot be captured, or None if it can.

    A capture needs at least one layer with an attention call, and no layer with several.
    """
    silent = _LINEAR, _CALLS.format(0)
    if all(reason in silent for reason in reasons):
        return reasons[0]
    repeated = (x for x in reasons if x and x not in silent and x.endswith(_CALLS.split("{}")[1]))
    return next(repeated, None)


def _reason(number: int, layer: Any, calls: list[_Call]) -> str | None:
    """Why the index cannot serve layer `number`, whose cache layer is `layer`, or None."""
    if isinstance(layer, LinearAttentionCacheLayerMixin):
        return _LINEAR
    own = [call for call in calls if getattr(call.module, "layer_idx", None) == number]
    if len(own) != 1:
        return _CALLS.format(len(own))
    call = own[0]
    if not is_causal(call.module, call.kwargs):
        return "attention is not causal"
    if not binds(call.kwargs.get("sliding_window"), getattr(call.module, "config", None)):
        call.kwargs.pop("sliding_window", None)
    supported = _SUPPORTED_OPTIONS | (SCORE_RULES if has_score_rules(call.key.device) else set())
    rules = [
        _RULES.get(name, f"the attention option {name}")
        for name, option in call.kwargs.items()
        if name not in supported and (isinstance(option, Tensor) or type(option) in (int, float))
    ]
    if rules:
        return ", ".join(rules)
    if getattr(layer, "is_sliding", False):
        return "sliding window"
    if call.mask is not None:
        return "the mask is more than causality and padding"
    watched: Any = call.kwargs.get("foveal_watched")
    if watched is not layer:
        return _NO_CACHE
    if call.key is not watched.keys or call.value is not watched.values:
        return "the layer changes its keys or values after caching them"
    if call.key.shape != call.value.shape or call.key.shape[-1] > lib.MAX_WIDTH:
        return f"keys of size {call.key.shape[-1]} with values of size {call.value.shape[-1]}"
    return why_no_kernels(call.key.device, call.key.shape[-1])
