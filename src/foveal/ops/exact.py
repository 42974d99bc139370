"""Exact attention in PyTorch, for calls that the index cannot serve."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_CHUNK = 512  # Queries at a time, so that masks and scores stay linear in the context.


def causal_mask(queries: range, key_mask: Tensor | None, device: torch.device) -> Tensor:
    """What these positions see of the keys up to the last: bool [batch or 1, 1, queries, keys]."""
    positions = torch.arange(queries.stop, device=device)
    mask = (positions <= positions[queries.start :, None])[None, None]
    return mask if key_mask is None else mask & key_mask[:, None, None, : queries.stop]


def causal_attention(
    query: Tensor, keys: Tensor, values: Tensor, *, scale: float, key_mask: Tensor | None = None
) -> Tensor:
    """Differentiable attention with the arguments and the alignment of `foveal.attention`."""
    sdpa = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    queries, length = query.shape[2], keys.shape[2]
    if key_mask is None and queries in (1, length):  # Flash attention takes no mask tensor.
        return sdpa(query, keys, values, is_causal=queries > 1)
    if key_mask is not None:  # NaN in the padding would survive a weight of zero.
        hidden = ~key_mask[:, None, :, None]
        keys, values = keys.masked_fill(hidden, 0), values.masked_fill(hidden, 0)
    outputs, first = [], length - queries
    for chunk in query.split(_CHUNK, dim=2):
        stop = first + chunk.shape[2]
        mask = _mask(range(first, stop), key_mask, query.device)
        outputs.append(sdpa(chunk, keys[:, :, :stop], values[:, :, :stop], attn_mask=mask))
        first = stop
    return torch.cat(outputs, dim=2)


def _mask(queries: range, key_mask: Tensor | None, device: torch.device) -> Tensor:
    if key_mask is not None or device.type != "cuda" or not queries:
        return causal_mask(queries, key_mask, device)
    from torch.nn.attention.bias import causal_lower_right  # It takes a second to import.

    return causal_lower_right(len(queries), queries.stop)  # A marker, which flash attention takes.
