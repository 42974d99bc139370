"""What a forecast needs of a model with native layers: its queries, and a hook into decoding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import FovealError
from foveal.hf.caching.cache import Cache
from foveal.hf.caching.layers import length_of
from foveal.hf.hooks.capture import capture
from foveal.hf.native.bridge import why_not_fused
from foveal.hf.native.config import head_size
from foveal.hf.state import decoder_of, enabled_state
from foveal.ops.decoder import Lookahead
from foveal.ops.index import KVIndex

# Those whose layers all compute their queries as `mean_queries` does, and turn them alike.
_FAMILIES = (
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granite",
    "granitemoe",
)


@dataclass
class LayerView:
    """One layer's part in a pass over one text."""

    hidden: Tensor  # Its input, [1, tokens, hidden_size].
    query: Tensor  # Scaled, [1, query heads, tokens, head_dim].
    index: KVIndex


def native_decoder(model: nn.Module) -> Any:
    decoder = decoder_of(model)
    if reason := why_not_fused(decoder, enabled_state(decoder)):
        raise FovealError(f"prefetching needs a model that runs in native layers, but {reason}")
    if decoder.config.model_type not in _FAMILIES or any(enabled_state(decoder).reasons):
        raise FovealError(
            f"prefetching needs a model of type {', '.join(_FAMILIES)}, with no sliding window"
        )
    return decoder


def sizes_of(model: nn.Module) -> tuple[int, int, int, int]:
    """The layers, KV heads, head size and hidden size."""
    config = native_decoder(model).config
    heads = config.num_key_value_heads, head_size(config)
    return config.num_hidden_layers, *heads, config.hidden_size


def mean_queries(model: nn.Module) -> Tensor:
    """Each layer's map from its normalised input to each group's mean scaled query, before RoPE.

    Returns [layers, num_kv_heads, head_dim, hidden_size].
    """
    _, num_kv_heads, head_dim, hidden_size = sizes_of(model)
    maps = []
    for layer in native_decoder(model).layers:
        attention = layer.self_attn
        weight = attention.q_proj.weight * layer.input_layernorm.weight * attention.scaling
        maps.append(weight.view(num_kv_heads, -1, head_dim, hidden_size).mean(1))
    return torch.stack(maps).detach()


@torch.no_grad()
def observe_layers(
    model: nn.Module, ids: Tensor, cache: Cache
) -> tuple[list[LayerView], Tensor, Tensor]:
    """Adds `ids`, [1, tokens], to the cache. Also returns cos and sin, [1, tokens, head_dim]."""
    decoder: Any = decoder_of(model)
    start = length_of(cache)
    calls: list[Any] = []
    with capture(model, lambda call: calls.append((call.query * call.scale, call.memory))):
        hidden = decoder(input_ids=ids, cache=cache, output_hidden_states=True).hidden_states
    cos, sin = decoder.rotary_emb(hidden[0], torch.arange(start, start + ids.shape[1])[None])
    return [LayerView(x, *call) for x, call in zip(hidden[:-1], calls, strict=True)], cos, sin


def set_lookahead(model: nn.Module, lookahead: Lookahead | None) -> None:
    state = enabled_state(decoder_of(model))
    if lookahead is not None:
        native_decoder(model)
        if state.budget is None:
            raise FovealError("there is nothing to prefetch: give the model a `memory` budget")
    state.lookahead = lookahead
