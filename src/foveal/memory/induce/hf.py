"""Extracts a causal LM's keys and values, and lets it attend to stored ones beside its own.

Stored tokens are prefilled at negative positions. Rotary attention sees only distances, so they lie
just before any text that starts at 0, and that text's positions and cache need no change.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel

from foveal.errors import FovealError
from foveal.hf.attention import Result, exact_forward
from foveal.hf.caching.layers import cache_among
from foveal.hf.hooks.real_keys import real_keys
from foveal.hf.hooks.replica import Model, replica
from foveal.hf.hooks.sharing import changed, refusing_late_calls, switched
from foveal.hf.masks import build_mask, is_implicit
from foveal.hf.state import decoder_of, state_of
from foveal.hf.survey import survey
from foveal.ops.exact import causal_mask

_NAME = "foveal_recall"
_RECALLED_KEY = "foveal_recalled"
_SEEN_KEY = "foveal_seen"
_FILLED_KEY = "foveal_filled_under"  # A cache's attribute: a memory's signature, and a length.
_CHUNK = 256  # Queries at a time, so that the scores stay linear in the context.
_PROBE_TOLERANCE = 0.1  # Relative. Wide enough for the rounding of bfloat16 and int8.


@dataclass(frozen=True)
class Recalled:
    """The stored slots that every query attends to. `bias` and `gates` add to their logits."""

    keys: Tensor  # [layers, num_kv_heads, slots, head_dim]
    values: Tensor  # [layers, num_kv_heads, slots, head_dim]
    bias: Tensor  # [prompts, slots]
    gates: Tensor  # [layers]

    def signature(self) -> Tensor:
        """Numbers that identify this memory and its prompts' weights, to mark caches with."""
        parts = self.values[-1, 0, :, 0], self.bias.flatten(), self.gates
        return torch.cat([part.detach().float() for part in parts])


@dataclass(frozen=True)
class Prefilled:
    states: Tensor  # [batch, tokens, hidden_size], after the final norm
    keys: Tensor  # [batch, layers, num_kv_heads, tokens, head_dim]
    values: Tensor  # [batch, layers, num_kv_heads, tokens, head_dim]


def ready_replica(model: Model) -> Model:
    """A replica for the memory's own passes. Raises if the model is enabled, in use or training."""
    model = replica(model)
    decoder = decoder_of(model)
    if state_of(decoder) is not None:
        raise FovealError(
            "a memory cannot serve a model that attends through Foveal's index; "
            "call foveal.disable(model) first"
        )
    if decoder.config._attn_implementation == _NAME:
        raise FovealError("this model is attending to a memory already; leave that block first")
    if decoder.training:
        raise FovealError("a memory needs a frozen model; call model.eval() first")
    return model


def check_architecture(model: Any) -> Prefilled:
    """Raises if a memory cannot serve the model. Returns a sample prefill, for its shapes."""
    model = ready_replica(model)
    decoder = decoder_of(model)
    refusal = f"a memory cannot serve {type(model).__name__}"
    if model.get_output_embeddings() is None:
        raise FovealError(f"{refusal}: it has no output head; load it with AutoModelForCausalLM")
    if reason := _why_not_rotary(decoder) or next(filter(None, survey(decoder).reasons), None):
        raise FovealError(f"{refusal}: {reason}")
    ids = torch.arange(2, 18, device=decoder.device)[None] % decoder.config.vocab_size
    mask = torch.ones_like(ids)
    expected = final_states(model, ids, mask).float()
    try:
        prefilled = prefill_examples(model, ids, mask)
    except (IndexError, RuntimeError) as error:
        raise FovealError(f"{refusal}: its keys could not be read ({error!r})") from error
    # The median, since rounding alone can change a rare token's state by half.
    change = (prefilled.states - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not change.median() <= _PROBE_TOLERANCE:
        raise FovealError(f"{refusal}: its states depend on absolute positions")
    return prefilled


@torch.no_grad()
def final_states(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    """[batch, tokens, hidden_size], from the model's own attention."""
    out = decoder_of(model)(
        input_ids=ids, attention_mask=mask, position_ids=_positions(mask), use_cache=False
    )
    states: Tensor = out.last_hidden_state
    return states


@torch.no_grad()
def prefill_examples(model: nn.Module, ids: Tensor, mask: Tensor) -> Prefilled:
    """Prefills left-padded `ids` [batch, tokens], with the last token at position -1."""
    decoder = decoder_of(model)
    positions = torch.arange(-ids.shape[1], 0, device=ids.device).expand_as(ids)
    seen: dict[int, tuple[Tensor, Tensor]] = {}
    with switched(decoder, _NAME):
        out = decoder(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            use_cache=False,
            **{_SEEN_KEY: seen},
        )
    keys, values = zip(*(seen[layer] for layer in sorted(seen)), strict=True)
    return Prefilled(out.last_hidden_state, torch.stack(keys, 1), torch.stack(values, 1))


@contextmanager
def attending(model: nn.Module, recalled: Recalled) -> Iterator[None]:
    """Every call inside the block attends to `recalled`."""
    decoder = decoder_of(model)
    signature = recalled.signature()

    def change(undo: ExitStack) -> None:
        undo.enter_context(switched(decoder, _NAME))
        before, after = partial(_before_forward, recalled, signature), partial(_mark, signature)
        undo.enter_context(decoder.register_forward_pre_hook(before, with_kwargs=True))
        undo.enter_context(decoder.register_forward_hook(after, with_kwargs=True))
        undo.enter_context(refusing_late_calls(decoder))

    with changed(decoder, change):
        yield


def _why_not_rotary(decoder: PreTrainedModel) -> str | None:
    kinds = [str(module.rope_type) for module in decoder.modules() if "rope_type" in vars(module)]
    if not kinds:
        return "it has no rotary positions"
    if any("dynamic" in kind or "longrope" in kind for kind in kinds):
        return "its rotary frequencies change with the length of the text"
    return None


def _positions(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(-1) - 1).clamp(min=0)


def _before_forward(
    recalled: Recalled,
    signature: Tensor,
    decoder: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Checks the call before it touches a cache, and sends the memory down with its keywords."""
    if decoder.config._attn_implementation != _NAME:
        raise FovealError("the model's attention was switched while it attended to a memory")
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise FovealError("attention weights are not available while a memory is attended")
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    new = next((x for x in inputs if isinstance(x, Tensor) and x.ndim > 1), None)
    if new is None:
        return args, kwargs  # The model will say what is missing.
    if len(new) % len(recalled.bias):
        raise FovealError(
            f"the memory was recalled for {len(recalled.bias)} prompts, but this call has a batch "
            f"of {len(new)}; recall it for these prompts"
        )
    cached = _checked_length(cache_among(*args, *kwargs.values()), signature)
    kwargs = {**kwargs, _RECALLED_KEY: recalled}
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    placed = len(args) > 2 or kwargs.get("position_ids") is not None
    if not placed and (real := real_keys(mask)) is not None:
        # By default padding takes up positions, which would put a gap between the memory and the
        # text.
        kwargs["position_ids"] = _positions(real)[:, : cached + new.shape[1]][:, -new.shape[1] :]
    return args, kwargs


def _checked_length(cache: Cache | None, signature: Tensor) -> int:
    """The cache's length. Raises unless all of it was filled under the memory `signature`."""
    if cache is None or not (length := int(cache.get_seq_length())):
        return 0
    theirs, filled = vars(cache).get(_FILLED_KEY, (None, 0))
    if filled < length or theirs.shape != signature.shape or not theirs.allclose(signature):
        raise FovealError(
            "this cache was filled without this memory, or with one recalled for other prompts: "
            "recall it for the prompts that filled the cache, or start a new cache"
        )
    return length


def _mark(
    signature: Tensor, decoder: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any
) -> None:
    """After a call: notes on the cache which memory its tokens attended to."""
    results = output.values() if isinstance(output, dict) else output
    cache = cache_among(*args, *kwargs.values(), *results)
    if cache is not None and _RECALLED_KEY in kwargs:
        vars(cache)[_FILLED_KEY] = signature, int(cache.get_seq_length())


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> Result:
    """Takes [batch, heads, tokens, head_dim] and returns [batch, queries, heads, head_dim]."""
    layer: int = module.layer_idx
    kwargs.pop(_SEEN_KEY, {})[layer] = key, value
    recalled: Recalled | None = kwargs.pop(_RECALLED_KEY, None)
    if recalled is None:
        return exact_forward(module, query, key, value, attention_mask, False, kwargs)

    batch, _, queries, head_dim = query.shape
    mask, length = attention_mask, key.shape[2]
    if mask is None or is_implicit(mask):
        mask = causal_mask(range(length - queries, length), mask, query.device)
    # `generate` puts the beams and samples of one prompt in consecutive rows.
    bias = recalled.bias.repeat_interleave(batch // len(recalled.bias), 0) + recalled.gates[layer]
    stored = recalled.keys[layer].to(key), recalled.values[layer].to(value)
    scaled = query * (kwargs.get("scaling") or head_dim**-0.5)
    chunks = zip(
        scaled.split(_CHUNK, 2), mask.expand(-1, -1, queries, -1).split(_CHUNK, 2), strict=True
    )
    outputs = [_mix(chunk, key, value, visible, *stored, bias) for chunk, visible in chunks]
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


def _mix(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    stored_keys: Tensor,
    stored_values: Tensor,
    bias: Tensor,
) -> Tensor:
    """One softmax over the slots and the text, to [batch, heads, queries, head_dim].

    SDPA would need the slots copied for every row of the batch.
    """
    batch, heads, queries, head_dim = query.shape
    num_kv_heads, slots, _ = stored_keys.shape
    grouped = query.reshape(batch, num_kv_heads, -1, head_dim)
    text = (grouped @ key.mT).view(batch, heads, queries, -1).float()
    lowest = torch.finfo(text.dtype).min  # Finite, since padding may see nothing at all.
    text = text.masked_fill(~mask, lowest) if mask.dtype == torch.bool else text + mask
    memory = torch.einsum("bhqd,hsd->bhqs", grouped, stored_keys) + bias[:, None, None]
    weights = torch.cat([memory, text.view(*grouped.shape[:3], -1)], -1).softmax(-1).to(value)
    recalled = torch.einsum("bhqs,hsd->bhqd", weights[..., :slots], stored_values)
    return (weights[..., slots:] @ value + recalled).reshape(batch, heads, queries, -1)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, build_mask)
