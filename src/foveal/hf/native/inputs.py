"""Checks a call of a decoder, and gives its tensors as the blocks take them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_causal_mask

from foveal.hf.caching.layers import adopt
from foveal.hf.caching.windows import is_plain
from foveal.hf.native.caches import memories_of
from foveal.hf.native.config import depends_on_length, rope_kinds, sliding_window
from foveal.hf.native.plan import Plan
from foveal.hf.state import STATE_KEY
from foveal.ops.decoder import Inputs
from foveal.ops.exact import causal_mask


class NotNativeError(Exception):
    """The call needs the modules."""


def native_inputs(
    decoder: Any,
    plan: Plan,
    embeddings: Tensor,
    mask: Any,
    positions: Tensor | None,
    cache: Any,
    options: dict[str, Any],
) -> tuple[Inputs, list[Any]]:
    """Also returns the layers of the cache, or of a temporary one. Raises `NotNativeError`."""
    config, state = plan.config, options[STATE_KEY]
    _require(
        embeddings.dtype == torch.float32
        and embeddings.is_cpu
        and embeddings.shape[2:] == (config["hidden_size"],)
        and embeddings.numel() > 0
        and not (embeddings.requires_grad and torch.is_grad_enabled())
    )
    batch, tokens, _ = embeddings.shape
    filled = cache
    if cache is None:
        filled = DynamicCache(config=decoder.config)
        adopt(filled, decoder.config, state, state.cache_dtype)
    memories = memories_of(filled, state, plan.caches, batch)
    if memories is None:
        raise NotNativeError
    start = next(memory.length for memory in memories if memory is not None)
    if not config["sliding_window"]:  # One that spans the context still hides keys beyond that.
        _require(start + tokens <= (sliding_window(decoder.config) or start + tokens))
    positions = _positions(positions, batch, range(start, start + tokens))
    if mask is None and cache is None:  # Positions may then mark packed sequences.
        _require(create_causal_mask(decoder.config, embeddings, None, None, positions) is None)
    key_mask = _key_mask(plan, mask, embeddings, start)
    layer_rows = None
    if part := plan.blueprint.layer_embedding:
        layer_rows = options.get("per_layer_inputs")
        _require(is_plain(layer_rows, (batch, tokens, len(memories), part.size)))

    ropes = []
    for kind, prefix in rope_kinds(decoder).values():
        rotary = decoder.rotary_emb
        if depends_on_length(kind):
            rotary(embeddings, positions)  # It sets its frequencies for this call.
        ropes.append(
            (getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling"))
        )
    pairs = [(len(rope["frequencies"]),) for rope in config["ropes"].values()]
    _require([frequencies.shape for frequencies, _ in ropes] == pairs)
    if hasattr(decoder, "embedding_multiplier"):
        embeddings = embeddings * decoder.embedding_multiplier
    # Only decoders whose last layers share keys take this option.
    kept = options.get("logits_to_keep") if None in memories else None
    outputs = min(kept, tokens) if type(kept) is int and kept > 0 else tokens
    return Inputs(
        embeddings, memories, positions, key_mask, ropes, layer_rows, outputs
    ), filled.layers


def _require(condition: object) -> None:
    if not condition:
        raise NotNativeError


def _positions(given: Tensor | None, batch: int, default: range) -> Tensor:
    if given is None:
        return torch.arange(default.start, default.stop, device="cpu")[None]
    if given.ndim == 3:  # Qwen3.5 has several axes, which are equal for text.
        _require((given == given[0]).all())
        given = given[0]
    _require(given.shape in ((1, len(default)), (batch, len(default))) and not given.requires_grad)
    return given


def _key_mask(plan: Plan, mask: Any, embeddings: Tensor, start: int) -> Tensor | None:
    """The padding, bool [batch, keys], if that is all that the mask adds to causality."""
    batch, tokens, _ = embeddings.shape
    if isinstance(mask, Mapping):  # A multimodal model has made one for each type of layer.
        _require(set(mask) <= {"full_attention", "sliding_attention"})
        padding: Tensor | None = mask.get("full_attention")
    elif mask is None:
        padding = None
    else:
        _require(isinstance(mask, Tensor) and mask.shape == (batch, start + tokens))
        padding = None if mask.all() else mask.to("cpu", torch.bool)
    _require(
        padding is None or (padding.shape, padding.dtype) == ((batch, start + tokens), torch.bool)
    )
    if isinstance(mask, Mapping) and (window := plan.config["sliding_window"]):
        # Images may see each other in these layers alone.
        given: Any = mask.get("sliding_attention")
        seen = causal_mask(range(start, start + tokens), padding, embeddings.device)
        seen = seen.triu(start + 1 - window)[..., max(start + 1 - window, 0) :]
        _require(isinstance(given, Tensor) and given.shape[-2:] == seen.shape[-2:])
        _require(given.dtype == torch.bool and (given == seen).all())
    return padding
