"""Switches a loaded model's attention to the index and back, and reports which is in use."""

import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from foveal.hf.attention import attention_forward
from foveal.hf.budget import budget_for
from foveal.hf.caching.cache import Cache, scratch_cache, take_over
from foveal.hf.caching.fit_call import begin_call, end_call, fit_to_generate
from foveal.hf.caching.guards import guard, unguard
from foveal.hf.caching.layers import adopt, cache_among
from foveal.hf.hooks.slots import slots_of
from foveal.hf.masks import build_mask
from foveal.hf.native.bridge import NativeDecoder, why_not_fused
from foveal.hf.packed.modules import weight_format
from foveal.hf.rotary import scalings_of
from foveal.hf.state import NAME, SHARED_KEY, STATE_KEY, EnabledState, decoder_of, state_of
from foveal.hf.status import LayerStatus, Status
from foveal.hf.survey import survey
from foveal.ops.backends import kernel_name, why_no_kernels
from foveal.ops.checks import check_cache_dtype
from foveal.settings import DEFAULT_THRESHOLD, check_threshold, memory_size

Model = TypeVar("Model", bound=nn.Module)

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, build_mask)


def enable(
    model: Model,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    cache_dtype: torch.dtype | None = None,
    memory: int | str | None = None,
) -> Model:
    """Makes a causal LM attend through the index, in `generate`, `pipeline` and direct calls.

    Each key whose softmax weight is at least `threshold` is attended exactly; 0 is dense
    attention. Layers that the index cannot serve stay exact, and `status` says why. With `memory`,
    in bytes or as "600MB", each cache takes no more than that and keeps its exact rows in a file.
    Calling it again replaces the settings. Returns the model.
    """
    check_threshold(threshold)
    check_cache_dtype(cache_dtype)
    size = memory_size(memory)
    decoder = decoder_of(disable(model))
    previous = decoder.config._attn_implementation
    if previous == NAME:  # Another model that shares this configuration is enabled.
        previous = "sdpa" if decoder._supports_sdpa else "eager"
    reasons, sources = survey(decoder)
    state = EnabledState(
        float(threshold), cache_dtype, previous, reasons, scalings_of(decoder), sources
    )
    # A model of windows or states alone has no index, but its native blocks still need the state.
    state.is_switched = None in reasons or (
        isinstance(decoder, NativeDecoder) and not why_not_fused(decoder, state)
    )
    if size is not None:
        state.budget = budget_for(decoder, size, state)
    vars(decoder)[STATE_KEY] = state
    state.hooks = [
        decoder.register_forward_pre_hook(_before_forward, with_kwargs=True),
        decoder.register_forward_hook(_after_forward, with_kwargs=True),
    ]
    guard(model)
    if state.is_switched:
        decoder.set_attn_implementation(NAME)
    elif not slots_of(decoder):  # A converted model is meant to have no index.
        why = "; ".join(dict.fromkeys(filter(None, reasons)))
        warnings.warn(f"Foveal can serve no layer of this model: {why}", stacklevel=2)
    return model


def disable(model: Model) -> Model:
    """Gives a model its own attention back. Its caches stay usable. Returns the model."""
    decoder = decoder_of(model)
    state: EnabledState | None = vars(decoder).pop(STATE_KEY, None)
    if state is not None:
        for hook in state.hooks:
            hook.remove()
        unguard(model)
        if state.is_switched and decoder.config._attn_implementation == NAME:
            decoder.set_attn_implementation(state.previous)
    return model


def status(model: nn.Module) -> Status:
    """Each layer's path, and the reason for any that is exact. Print it for a summary."""
    decoder = decoder_of(model)
    state = state_of(decoder)
    weights, kernel = weight_format(model), kernel_name(decoder.device)
    suspended = _why_suspended(decoder)
    unfused = why_not_fused(decoder, None if suspended else state)
    if kernel == "triton":
        unfused = unfused or "native layers need the CPU's kernels"
    if state is None:
        return Status(False, None, kernel, weights, (), unfused, None)
    reasons = [reason or suspended for reason in state.reasons]
    layers = (LayerStatus(i, "exact" if why else "index", why) for i, why in enumerate(reasons))
    stats = state.stats
    share = stats.exact / stats.visible if stats.visible else None
    return Status(True, state.threshold, kernel, weights, tuple(layers), unfused, share)


def _why_suspended(decoder: PreTrainedModel) -> str | None:
    """What has changed since `enable` so that no layer uses the index, or None if nothing has."""
    if decoder.config._attn_implementation != NAME:
        return f"attention was switched to {decoder.config._attn_implementation}"
    if reason := why_no_kernels(decoder.device):
        return f"the model was moved, and {reason}"
    if decoder.training and getattr(decoder, "gradient_checkpointing", False):
        # Checked here, since its first pass may look like inference.
        return "gradient checkpointing is on"
    return None


def _before_forward(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Before each call of the decoder: prepares the cache, and adds the state to the keywords."""
    state = state_of(decoder)
    if state is None:
        return None
    kwargs = dict(kwargs)
    if len(args) > 1:  # Passes the rest by name, since models differ in their order.
        names = list(inspect.signature(decoder.forward).parameters)[1:]
        args, kwargs = args[:1], kwargs | dict(zip(names, args[1:], strict=False))
    cache, new = cache_among(*kwargs.values()), _new_tokens(args, kwargs)
    dynamic = cache if isinstance(cache, DynamicCache) and not cache.offloading else None
    if state.is_switched and not _why_suspended(decoder):
        kwargs[STATE_KEY] = state
        if state.sources:
            kwargs[SHARED_KEY] = {}
        if kwargs.get("logits_to_keep") is not None and _has_padding(kwargs.get("attention_mask")):
            # Gemma 4 would cut its masks down to these tokens, and padding alone has no such axis.
            kwargs.pop("logits_to_keep", None)
        if cache is None:
            use_cache = kwargs.get("use_cache")
            if getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache:
                kwargs.pop("past_key_values", None)
                cache = kwargs["cache"] = scratch_cache(decoder, "sample")
        elif dynamic is not None:
            adopt(dynamic, decoder.config, state, state.cache_dtype)
    take_over(cache, decoder)
    if new is not None and dynamic is not None:
        fit_to_generate(dynamic, new, kwargs)
    if new is not None and isinstance(cache, Cache):
        begin_call(cache, decoder, new, kwargs)
    return args, kwargs


def _after_forward(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
    """After each call of the decoder: records the call's tokens in its cache's transcript."""
    state, cache, new = state_of(decoder), cache_among(*kwargs.values()), _new_tokens(args, kwargs)
    if state is not None and isinstance(cache, Cache) and new is not None:
        was_suspended = None in state.reasons and STATE_KEY not in kwargs
        end_call(cache, new, kwargs, 0.0 if was_suspended else state.threshold)


def _has_padding(mask: Any) -> bool:
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()


def _new_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The call's token ids, [batch, tokens], or embeddings, [batch, tokens, hidden_size]."""
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    return next((x for x in inputs if isinstance(x, Tensor) and x.ndim > 1), None)
