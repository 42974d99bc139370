"""Attention over a KV index, with no false negatives.

The problem and the promise are Louver's (Dehghankar and Asudeh, arXiv 2605.06763). Louver bounds
groups of keys and drops the keys it rules out; here each key has its own bound, from its 4-bit
code, and the keys ruled out are still attended, through their codes.
"""

from dataclasses import dataclass
from typing import Literal, overload

import torch
from torch import Tensor

from foveal.errors import FovealError
from foveal.ops.checks import check_query, check_scale, check_threshold, checked_mask
from foveal.ops.exact import causal_attention, causal_mask
from foveal.ops.index import KVIndex
from foveal.ops.native import address, as_rows, lib, view

DEFAULT_THRESHOLD = 0.01


@dataclass
class Tally:
    """Counts the pairs of a query and a visible key that the kernels have attended."""

    exact: int = 0
    visible: int = 0
    bytes_read: int = 0

    def add(self, exact: int, visible: int, bytes_read: int) -> None:
        self.exact += exact
        self.visible += visible
        self.bytes_read += bytes_read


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
    audit: bool = False,
    tally: Tally | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`attention`, which also adds the kernels' counts to `tally`."""
    if not isinstance(index, KVIndex):
        raise TypeError(f"index must be a foveal.KVIndex, not {type(index).__name__}")
    storage, length = index._storage, len(index)
    check_query(query, storage.shape)
    check_threshold(threshold)
    batch, heads, queries, head_dim = query.shape
    if queries > length:
        raise FovealError(
            f"{queries} queries but only {length} keys: append the queries' own keys first"
        )
    scale = head_dim**-0.5 if scale is None else float(scale)
    check_scale(scale)
    key_mask = checked_mask(key_mask, batch, length)
    exact = query.new_zeros(batch, heads, queries, length, dtype=torch.bool) if audit else None

    if torch.is_grad_enabled() and (query.requires_grad or index._graph):
        keys, values = index._tensors(torch.float32)
        out = causal_attention(query.float(), keys, values, scale=scale, key_mask=key_mask)
        if exact is not None:
            exact |= causal_mask(range(length - queries, length), key_mask, query.device)
        return out.to(query.dtype), exact

    rows = as_rows(query)
    out = torch.empty_like(rows)  # Keeps the query's layout, which spares models a transpose.
    if out.stride(-1) != 1:
        out = rows.new_empty(rows.shape)
    counts = lib.attention(
        storage.handle,
        length,
        address(key_mask),
        view(rows),
        scale,
        float(threshold),
        view(out),
        address(exact),
    )
    if tally is not None:
        tally.add(*counts)
    return (out if rows is query else out.to(query.dtype)), exact
