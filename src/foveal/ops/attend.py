"""Attention over a KV index, with no false negatives.

The problem and the promise are Louver's (Dehghankar and Asudeh, arXiv 2605.06763). Louver bounds
groups of keys and drops the keys it rules out; here each key has its own bound, from its 4-bit
code, and the keys ruled out are still attended, through their codes.
"""

import math
from typing import Literal, overload

import torch
from torch import Tensor

from foveal.errors import FovealError
from foveal.host.stats import AttentionStats
from foveal.ops.backends import has_score_rules
from foveal.ops.checks import check_scale, checked_lookup
from foveal.ops.exact import causal_attention, causal_mask
from foveal.ops.index import KVIndex
from foveal.settings import DEFAULT_THRESHOLD, check_threshold


@overload
def attention(
    query: Tensor,
    index: KVIndex,
    *,
    threshold: float = ...,
    scale: float | None = ...,
    key_mask: Tensor | None = ...,
    return_exact: Literal[False] = ...,
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    index: KVIndex,
    *,
    threshold: float = ...,
    scale: float | None = ...,
    key_mask: Tensor | None = ...,
    return_exact: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    query: Tensor,
    index: KVIndex,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    return_exact: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention, with the last query at the last key.

    For every query head, each visible key whose softmax weight is at least `threshold` is attended
    exactly; the others are attended through 4-bit codes. A threshold of 0 is dense attention, and
    so is a call that needs gradients. A query that sees no key gives zeros.

    query: [batch, query heads, queries, head_dim]
    scale: multiplies the scores; 1 / sqrt(head_dim) by default
    key_mask: bool [batch, keys], True where a key is visible
    Returns the output, with the query's shape and type. With `return_exact`, also the keys that
    were attended exactly, bool [batch, query heads, queries, keys].
    """
    out, exact = attend(query, index, threshold, scale, key_mask, audit=return_exact)
    return out if exact is None else (out, exact)


def attend(
    query: Tensor,
    index: KVIndex,
    threshold: float,
    scale: float | None,
    key_mask: Tensor | None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    audit: bool = False,
    stats: AttentionStats | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`attention`, which also adds the kernels' counts to `stats`.

    softcap: makes each score softcap * tanh(score / softcap)
    sinks: [query heads], one more logit for each, which takes weight and has no value
    These two need the CPU's kernels, and give no gradients.
    """
    if not isinstance(index, KVIndex):
        raise TypeError(f"index must be a foveal.KVIndex, not {type(index).__name__}")
    storage, length = index._storage, len(index)
    lookup = checked_lookup(query, key_mask, storage, length)
    check_threshold(threshold)
    batch, heads, queries, head_dim = query.shape
    if queries > length:
        raise FovealError(
            f"{queries} queries but only {length} keys: append the queries' own keys first"
        )
    scale = head_dim**-0.5 if scale is None else float(scale)
    check_scale(scale)
    exact = query.new_zeros(batch, heads, queries, length, dtype=torch.bool) if audit else None

    if softcap is not None or sinks is not None:
        if not has_score_rules(query.device):
            raise FovealError("only the CPU's kernels take soft caps and sinks")
        if softcap is not None and not 0 < softcap < math.inf:
            raise FovealError(f"a soft cap must be a positive number, not {softcap}")
        if sinks is not None and sinks.shape != (heads,):
            raise FovealError(f"{heads} heads need a sink each, not {list(sinks.shape)}")
        lookup.softcap = softcap or 0.0
        lookup.sinks = None if sinks is None else sinks.detach().float().cpu().contiguous()
    elif torch.is_grad_enabled() and (query.requires_grad or index._graph):
        keys, values = index._tensors(torch.float32)
        out = causal_attention(query.float(), keys, values, scale=scale, key_mask=key_mask)
        if exact is not None:
            exact |= causal_mask(range(length - queries, length), key_mask, query.device)
        return out.to(query.dtype), exact
    return storage.attend(lookup, float(threshold), scale, exact, stats), exact
