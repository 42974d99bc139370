"""Replaces a Llama-like model's attention modules with `foveal.nn` layers."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from foveal.convert.cache_layer import StateLayer, load_rows, store_rows
from foveal.errors import FovealError
from foveal.hf.hooks.slots import NAME, OUTPUTS_KEY, NativeParts, Slot, slots_of
from foveal.hf.masks import binds, build_mask, is_implicit
from foveal.hf.state import decoder_of

if TYPE_CHECKING:  # Every model imports this file, but only a converted one needs the layers.
    from foveal.nn.causal import CausalLayer
    from foveal.nn.heads import Heads

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_NORMS = ("q_norm", "k_norm")


def _no_attention(*args: Any, **kwargs: Any) -> Any:
    raise FovealError("this model shares its configuration with a converted one; give it a copy")


AttentionInterface.register(NAME, _no_attention)
AttentionMaskInterface.register(NAME, build_mask)


class MixerSlot(Slot):
    """Adapts a `CausalLayer` to the signature of transformers' attention modules.

    The layer counts positions itself, so the model's rotary embeddings are ignored.
    """

    layer: "CausalLayer"

    def __init__(self, layer: "CausalLayer", number: int) -> None:
        from foveal.nn.orthros import OrthrosAttention

        super().__init__()
        self.layer, self.layer_idx = layer, number
        self.two_streams = isinstance(layer, OrthrosAttention)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: transformers.Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        if not is_implicit(attention_mask):
            raise FovealError(
                "a converted model needs a [batch, tokens] padding mask and a dynamic cache; "
                "it takes no packed sequences, and no other attention implementation"
            )
        cache_layer = None if cache is None else self.prepare(cache)
        if self.two_streams:
            y = self._both_streams(hidden_states, attention_mask, cache_layer, kwargs[OUTPUTS_KEY])
            return y, None
        tokens = hidden_states.shape[1]
        y, state = self.layer(
            hidden_states, cache_layer and cache_layer.state, mask=_last(attention_mask, tokens)
        )
        if cache_layer is not None:
            cache_layer.advance(state, tokens)
        return y, None

    def prepare(self, cache: transformers.Cache) -> Any:
        layers: list[Any] = cache.layers
        layers.extend(DynamicLayer() for _ in range(self.layer_idx + 1 - len(layers)))
        kind = DynamicLayer if self.two_streams else StateLayer
        old = layers[self.layer_idx]
        if type(old) is not kind:
            if type(old) not in (DynamicLayer, DynamicSlidingWindowLayer) or old.get_seq_length():
                raise FovealError("a converted model needs a dynamic cache that it filled itself")
            layers[self.layer_idx] = (
                DynamicLayer() if self.two_streams else StateLayer(self._max_stored_tokens())
            )
        return layers[self.layer_idx]

    def native_parts(self) -> NativeParts:
        from foveal.convert.native_parts import native_parts

        return native_parts(self.layer)

    def _max_stored_tokens(self) -> float:
        """The most tokens that the layer's state keeps rows for, or inf if it keeps all."""
        from foveal.nn.convolution import ShortConvolution
        from foveal.nn.hybrid import GatedDeltaNet

        unbounded = not isinstance(self.layer, GatedDeltaNet)
        window = getattr(self.layer, "window", None if unbounded else 0)
        tails = [m.size for m in self.layer.modules() if isinstance(m, ShortConvolution)]
        return math.inf if window is None else window + max(tails, default=0)

    def _both_streams(
        self, x: Tensor, padding: Tensor | None, cache_layer: Any, outputs: int
    ) -> Tensor:
        """Runs Orthros on x, whose last `outputs` tokens are the output stream."""
        layer: Any = self.layer
        base, output = x.split([x.shape[1] - outputs, outputs], dim=1)
        state = cache_layer and load_rows(cache_layer, padding)
        y, state = layer(base, state, mask=_last(padding, base.shape[1]))
        if cache_layer is not None:
            store_rows(cache_layer, state, padding)
        return torch.cat([y, layer.read(output, state, mask=_last(padding, outputs))], dim=1)


def _last(padding: Tensor | None, tokens: int) -> Tensor | None:
    return None if padding is None else padding[:, -tokens:]


def blocks_of(model: nn.Module) -> list[Any]:
    """The decoder's layers. Raises unless each has a `self_attn`, as Llama's do."""
    decoder = decoder_of(model)
    blocks = list(getattr(decoder, "layers", ()))
    if not blocks or not all(hasattr(block, "self_attn") for block in blocks):
        raise unsupported(decoder, "its layers are not laid out as Llama's")
    return blocks


def unsupported(model: Any, reason: str) -> FovealError:
    return FovealError(f"cannot convert this {model.config.model_type} model: {reason}")


def layers_of(model: nn.Module) -> list["CausalLayer"]:
    """The `foveal.nn` layer of each block. Empty unless the model is converted."""
    return [slot.layer for slot in slots_of(decoder_of(model)) if isinstance(slot, MixerSlot)]


def heads_of(model: PreTrainedModel) -> list["Heads"]:
    """A `Heads` for each layer, which shares that layer's projections and norms.

    Raises if the model's attention has parts or rules that `Heads` cannot express.
    """
    from foveal.nn.heads import Heads, Rotary

    decoder: Any = decoder_of(model)
    config, rope = decoder.config, getattr(decoder, "rotary_emb", None)
    if slots_of(decoder):
        raise unsupported(model, "it is already converted")
    attentions = [block.self_attn for block in blocks_of(model)]
    if binds(getattr(config, "sliding_window", None), config):
        raise unsupported(model, "it has a sliding window")
    if rope is None or not hasattr(rope, "inv_freq"):
        raise unsupported(model, "it has no single rotary embedding")
    if rope.rope_type in ("dynamic", "longrope"):
        raise unsupported(model, f"its {rope.rope_type} RoPE changes with a text's length")
    found = []
    for attention in attentions:
        parts = dict(attention.named_children()) | dict(attention.named_parameters(recurse=False))
        if set(parts) - set(_NORMS) != set(_PROJECTIONS):
            raise unsupported(model, f"its attention is made of {', '.join(parts)}")
        if 2 * len(rope.inv_freq) != attention.head_dim:
            raise unsupported(model, "its RoPE turns only part of a head")
        with torch.device("meta"):
            heads = Heads(
                config.hidden_size,
                config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_dim=attention.head_dim,
            )
        for name, part in parts.items():
            setattr(heads, name, part)
        heads.scale, heads.rotary = attention.scaling, Rotary(rope.inv_freq, rope.attention_scaling)
        found.append(heads)
    return found


@torch.no_grad()
def watch_attention(model: PreTrainedModel, ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Runs the model on `ids`, and returns each attention's input and output.

    Both are [batch, tokens, hidden_size].
    """
    calls = []

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        calls.append((args[0] if args else kwargs["hidden_states"], result[0]))

    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.self_attn.register_forward_hook(note, with_kwargs=True))
        decoder_of(model)(input_ids=ids, use_cache=False)
    return calls


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the model's modules and configuration that shares its parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def install(model: PreTrainedModel, layers: Sequence["CausalLayer"]) -> None:
    """Replaces each attention. Direct calls and `generate` then go through `layers`."""
    blocks = blocks_of(model)
    if len(layers) != len(blocks):
        raise FovealError(f"the model has {len(blocks)} layers, not {len(layers)}")
    slots = [MixerSlot(layer, number) for number, layer in enumerate(layers)]
    streams = {slot.two_streams for slot in slots}
    if len(streams) > 1:
        raise FovealError("Orthros must replace every layer's attention, or none")
    decoder_of(model).set_attn_implementation(NAME)
    for block, slot in zip(blocks, slots, strict=True):
        block.self_attn = slot.train(block.training)
    if True in streams:
        model.register_forward_pre_hook(_count_outputs, with_kwargs=True)
        decoder_of(model).register_forward_pre_hook(_default_outputs, with_kwargs=True)
        blocks[0].register_forward_pre_hook(_add_output_stream, with_kwargs=True)
        blocks[-1].register_forward_hook(_keep_output_stream, with_kwargs=True)


def _count_outputs(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Limits the output stream to the tokens whose logits the call keeps."""
    wanted = kwargs.get("logits_to_keep")
    return (
        (args, kwargs | {OUTPUTS_KEY: wanted}) if isinstance(wanted, int) and wanted > 0 else None
    )


def _default_outputs(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives every token an output, unless the call asks for fewer."""
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next((x.shape[1] for x in inputs if x is not None), 0)
    return args, kwargs | {OUTPUTS_KEY: min(kwargs.get(OUTPUTS_KEY, tokens), tokens)}


def _add_output_stream(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Appends the output stream to the base stream, along the token axis.

    That is safe because everything in a block but attention treats each token separately.
    """
    x, *rest = args
    return (torch.cat([x, x[:, -kwargs[OUTPUTS_KEY] :]], dim=1), *rest), kwargs


def _keep_output_stream(block: nn.Module, args: Any, kwargs: dict[str, Any], y: Tensor) -> Tensor:
    return y[:, -kwargs[OUTPUTS_KEY] :]
