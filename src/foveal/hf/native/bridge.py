"""Runs a loaded model's decoder on C++ blocks, unless hooks, gradients or outputs need its modules.

The modules stay where they are, with the only copy of the weights. The decoder becomes an instance
of a subclass, whose `forward` hands embeddings to the blocks or else calls its parent.
"""

import sys
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from foveal.hf.caching.layers import cache_among
from foveal.hf.hooks.calls import OBSERVER_KEY, Call, CallObserver
from foveal.hf.hooks.slots import slots_of
from foveal.hf.native.describe import is_native_family, lay_out_rows
from foveal.hf.native.head import use_native_head
from foveal.hf.native.inputs import NotNativeError, native_inputs
from foveal.hf.native.options import unapplied_options, why_options_refuse
from foveal.hf.native.plan import Plan, PlanSlot
from foveal.hf.state import STATE_KEY, EnabledState, decoder_of
from foveal.hf.subclasses import Mixin, mix_in
from foveal.models.families import FAMILIES
from foveal.ops.decoder import Finished, Inputs, LayerObservers, run_decoder

_PLAN_KEY = "foveal_plan"
# A call's keyword: a dict, whose keys are layers and whose values become those layers' inputs.
LAYER_INPUTS_KEY = "foveal_layer_inputs"
# Options of a call or a config that only the modules can serve.
_MODULES_ONLY = (
    *("output_hidden_states", "output_attentions", "output_router_logits", "debug_io"),
    *("shared_kv_states", "return_shared_kv_states", "seq_idx", "cu_seq_lens_q"),
)


def use_native_blocks(model: PreTrainedModel) -> None:
    """Sets up the native path, if the model is of a family that has one and is not converted."""
    decoder = decoder_of(model)
    if not is_native_family(decoder) or slots_of(decoder):
        return
    mix_in(decoder, NativeDecoder)
    vars(decoder)[_PLAN_KEY] = PlanSlot()
    use_native_head(model)
    lay_out_rows(decoder)
    if names := ", ".join(unapplied_options(decoder)):
        warnings.warn(
            f"the model's config sets {names}, which neither Foveal nor transformers applies",
            stacklevel=1,
        )


def warn_of_unknown_options(model: PreTrainedModel) -> None:
    """Says so if an option alone keeps a model of a native family from the native path."""
    decoder = decoder_of(model)
    if isinstance(decoder, NativeDecoder) and (reason := why_options_refuse(decoder)):
        warnings.warn(
            f"the model runs through transformers, which is slower: {reason}", stacklevel=3
        )


def why_not_fused(decoder: PreTrainedModel, state: EnabledState | None) -> str | None:
    """Why the decoder runs module by module, whatever the call."""
    if slots_of(decoder):
        return "converted layers are native only in a Session and the commands"
    if isinstance(decoder, NativeDecoder):
        return _plan_of(decoder).obstacle(decoder, state)
    if decoder.config.model_type in FAMILIES:
        return "the model was not opened by foveal.load"
    return f"{decoder.config.model_type} has no native layer"


class NativeDecoder(Mixin):
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        layer_inputs = kwargs.pop(LAYER_INPUTS_KEY, {})
        if inputs_embeds is None and input_ids is not None:
            if hasattr(self, "embed_tokens_per_layer") and kwargs.get("per_layer_inputs") is None:
                kwargs["per_layer_inputs"] = self.get_per_layer_inputs(input_ids)
            input_ids, inputs_embeds = None, self.embed_tokens(input_ids)
        if STATE_KEY in kwargs and inputs_embeds is not None and input_ids is None:
            own_cache = cache_among(cache, kwargs.get("past_key_values"))
            call = inputs_embeds, attention_mask, position_ids, own_cache
            if (output := _forward_natively(self, *call, layer_inputs, kwargs)) is not None:
                return output

        if cache is not None:  # transformers refuses it beside its older name.
            kwargs["cache"] = cache
        wants_states = kwargs.get("output_hidden_states", self.config.output_hidden_states)
        if layer_inputs:
            kwargs["output_hidden_states"] = True
        parent: Any = super()
        output = parent.forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        if layer_inputs:
            layer_inputs.update({layer: output.hidden_states[layer] for layer in layer_inputs})
            output.hidden_states = output.hidden_states if wants_states else None
        return output


def _plan_of(decoder: Any) -> Plan:
    slot: PlanSlot = vars(decoder)[_PLAN_KEY]
    return slot.current(decoder)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_natively(
    decoder: Any,
    embeddings: Tensor,
    mask: Any,
    positions: Tensor | None,
    cache: Cache | None,
    layer_inputs: dict[int, Tensor],
    options: dict[str, Any],
) -> Any:
    """What the parent's `forward` would return, or None if the call needs the modules."""
    plan = _usable_plan(decoder, options)
    if plan is None:
        return None
    try:
        inputs, layers = native_inputs(decoder, plan, embeddings, mask, positions, cache, options)
    except NotNativeError:
        return None
    hidden = _run(decoder, plan, inputs, layers, layer_inputs, options)
    output = _output_class(decoder)(last_hidden_state=hidden, cache=cache)
    as_tuple = options.get("return_dict", decoder.config.return_dict) is False
    return output.to_tuple() if as_tuple else output


def _output_class(decoder: Any) -> Any:
    names = type(decoder).__name__, "MoeModel", "BaseModel"
    found = (getattr(sys.modules[decoder.__module__], f"{x}OutputWithPast", None) for x in names)
    return next(filter(None, found))


def _usable_plan(decoder: Any, options: dict[str, Any]) -> Plan | None:
    """The decoder's plan, unless its state or the call's options need the modules."""
    state, config = options[STATE_KEY], decoder.config
    if options.get("is_causal", getattr(config, "is_causal", None)) is False:
        return None
    asked = (options.get(name, getattr(config, name, None)) for name in _MODULES_ONLY)
    if any(value is not None and value is not False for value in asked):  # 0 selects a layer.
        return None
    plan = _plan_of(decoder)
    if plan.obstacle(decoder, state) or plan.needs_gradients():
        return None
    return None if options.get(OBSERVER_KEY) and not plan.has_only_plain_attention else plan


def _run(
    decoder: Any,
    plan: Plan,
    inputs: Inputs,
    cache_layers: list[Any],
    layer_inputs: dict[int, Tensor],
    options: dict[str, Any],
) -> Tensor:
    """Returns the last hidden states, normalised, and fills in `layer_inputs`."""
    state: EnabledState = options[STATE_KEY]
    observers = LayerObservers(plan.config["num_attention_heads"])
    chunks: dict[int, list[Tensor]] = {layer: [] for layer in layer_inputs}
    for layer, kept in chunks.items():
        observers.on_input.setdefault(layer, []).append(partial(_keep, kept))
    if state.lookahead is not None and state.budget and inputs.hidden.shape[1] == 1:
        cos, sin = decoder.rotary_emb(inputs.hidden, inputs.positions)
        indexes = [layer.index for layer in cache_layers]
        for layer in range(len(indexes)):
            look = partial(state.lookahead, layer, indexes, cos=cos, sin=sin)
            observers.on_input.setdefault(layer, []).append(look)
    if observer := options.get(OBSERVER_KEY):
        observers.on_finished = partial(_show, decoder, observer, cache_layers, inputs.key_mask)
    hidden = run_decoder(plan.model, inputs, state.threshold, state.stats, observers)
    layer_inputs.update({layer: torch.cat(kept, 1) for layer, kept in chunks.items()})
    return hidden


def _keep(kept: list[Tensor], hidden: Tensor) -> None:
    kept.append(hidden.clone())


def _show(
    decoder: Any,
    observer: CallObserver,
    cache_layers: list[Any],
    mask: Tensor | None,
    done: Finished,
) -> None:
    index, scale = cache_layers[done.layer].index, decoder.layers[done.layer].self_attn.scaling
    start, mask = len(index) - done.query.shape[2], None if mask is None else mask[:, : len(index)]
    observer.on_attention(Call(done.layer, start, done.query, scale, done.attended, index, mask))
    observer.on_output(done.layer, done.hidden)
