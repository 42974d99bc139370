"""The attention function that an enabled model calls in every layer."""

import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from foveal.errors import FovealError
from foveal.hf.caching.layers import IndexLayer
from foveal.hf.hooks.calls import OBSERVER_KEY, Call, CallObserver
from foveal.hf.masks import is_implicit
from foveal.hf.state import LAYER_KEY, SHARED_KEY, STATE_KEY, EnabledState
from foveal.ops.attend import attend
from foveal.ops.backends import has_score_rules, why_no_kernels
from foveal.ops.exact import causal_mask
from foveal.ops.index import KVIndex
from foveal.ops.packed import needs_gradients
from foveal.ops.storage import DTYPES

Result = tuple[Tensor, Tensor | None]
SCORE_RULES = {"softcap", "s_aux"}  # Options of a call: a soft cap on scores, and learned sinks.


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> Result:
    """Attends through the index if the layer and the call allow it, and otherwise exactly.

    Takes [batch, heads, tokens, head_dim] and returns [batch, queries, heads, head_dim].
    """
    state: EnabledState | None = kwargs.pop(STATE_KEY, None)
    layer: IndexLayer | None = kwargs.pop(LAYER_KEY, None)
    observer: CallObserver | None = kwargs.pop(OBSERVER_KEY, None)
    shared: dict[int | None, KVIndex] = kwargs.pop(SHARED_KEY, {})
    number = getattr(module, "layer_idx", None)
    index = None if layer is None else layer.index
    if index is not None:
        shared[number] = index
    elif state is not None and number in state.sources:
        index = shared.get(state.sources[number])
    if getattr(getattr(module, "config", None), "output_attentions", False):
        kwargs.setdefault("output_attentions", True)
    if state is not None and state.serves(number):
        obstacle = _why_not_indexed(query, key, value, attention_mask, index, kwargs)
        if obstacle is None:
            if index is None:
                index = shared[number] = KVIndex(key, value, cache_dtype=state.cache_dtype)
            out, _ = attend(
                query,
                index,
                state.threshold,
                kwargs.get("scaling"),
                attention_mask,
                softcap=kwargs.get("softcap"),
                sinks=kwargs.get("s_aux"),
                stats=state.stats,
            )
            out = out.transpose(1, 2).contiguous()
            show(observer, module, query, index, attention_mask, out, kwargs)
            return out, None
        if not module.training:  # In training, exact attention is expected.
            warnings.warn(f"Foveal is using exact attention: {obstacle}", stacklevel=1)
    if index is not None:
        key, value = index._tensors(query.dtype)
    eager = state is not None and state.previous == "eager"
    result = exact_forward(module, query, key, value, attention_mask, eager, kwargs)
    show(observer, module, query, (key, value), attention_mask, result[0], kwargs)
    return result


def show(
    observer: CallObserver | None,
    module: nn.Module,
    query: Tensor,
    memory: KVIndex | tuple[Tensor, Tensor],
    mask: Tensor | None,
    out: Tensor,
    kwargs: dict[str, Any],
) -> None:
    """Tells `observer` of a finished call, whose output is [batch, queries, heads, head_dim]."""
    if observer is None:
        return
    layer, scale = getattr(module, "layer_idx", None), kwargs.get("scaling")
    if layer is None:
        raise FovealError(f"{type(module).__name__} does not say which layer it belongs to")
    call = Call(
        layer=layer,
        start=observer.start,
        query=query,
        scale=query.shape[3] ** -0.5 if scale is None else float(scale),
        output=out.transpose(1, 2),
        memory=memory,
        mask=mask,
        causal=is_causal(module, kwargs),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        biased=kwargs.get("position_bias") is not None,
    )
    observer.on_attention(call)


def _why_not_indexed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    index: KVIndex | None,
    kwargs: dict[str, Any],
) -> str | None:
    """Why this call cannot use its layer's index, or None if it can."""
    if query.dtype not in DTYPES:
        return f"the model computes in {query.dtype}"
    if reason := why_no_kernels(query.device):
        return reason
    if _has_score_rules(kwargs) and not has_score_rules(query.device):
        return "only the CPU's kernels take soft caps and sinks"
    if needs_gradients(query, key, value, kwargs.get("s_aux")):
        return "the call needs gradients; use torch.no_grad() if it does not"
    if index is None and key.shape[2] != query.shape[2]:
        return "this kind of cache has no index; use the default one or foveal.Cache"
    if not is_implicit(mask) or kwargs.get("is_causal") is False:
        return "the mask is more than causality and padding"
    if kwargs.get("dropout"):
        return "attention dropout is on"
    if kwargs.get("output_attentions"):
        return "attention weights were asked for"
    return None


def _has_score_rules(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(rule) is not None for rule in SCORE_RULES)


def is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    causal = kwargs.get("is_causal")
    return bool(getattr(module, "is_causal", True) if causal is None else causal)


def exact_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    eager: bool,
    kwargs: dict[str, Any],
) -> Result:
    """Exact attention: transformers' SDPA, or the model's own eager function.

    The eager one is also used for soft caps, learned sinks and returned weights, which SDPA lacks.
    """
    eager = eager or bool(kwargs.get("output_attentions"))
    eager = eager or _has_score_rules(kwargs)
    queries, keys = query.shape[2], key.shape[2]
    if mask is None:
        sdpa_is_causal = not eager and queries in (1, keys)
        if is_causal(module, kwargs) and not sdpa_is_causal:
            mask = causal_mask(range(keys - queries, keys), None, query.device)
    elif is_implicit(mask):
        mask = causal_mask(range(keys - queries, keys), mask, query.device)
    if not eager:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)
    return eager_forward(module, query, key, value, mask, **kwargs)


def eager_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Result:
    """Calls `eager_attention_forward` of the file that defines `module`'s class or a base class."""
    for cls in type(module).__mro__:
        if forward := getattr(sys.modules[cls.__module__], "eager_attention_forward", None):
            result: Result = forward(module, *args, **kwargs)
            return result
    raise FovealError(f"{type(module).__name__} has no eager attention to fall back on")
