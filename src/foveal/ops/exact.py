"""Exact attention in PyTorch, for calls that the index cannot serve."""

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
    if key_mask is not None:  # NaN in the padding would survive a weight of zero.
        hidden = ~key_mask[:, None, :, None]
        keys, values = keys.masked_fill(hidden, 0), values.masked_fill(hidden, 0)
    outputs = []
    first = keys.shape[2] - query.shape[2]
    for chunk in query.split(_CHUNK, dim=2):
        stop = first + chunk.shape[2]
        outputs.append(
            scaled_dot_product_attention(
                chunk,
                keys[:, :, :stop],
                values[:, :, :stop],
                attn_mask=causal_mask(range(first, stop), key_mask, query.device),
                scale=scale,
                enable_gqa=True,
            )
        )
        first = stop
    return torch.cat(outputs, dim=2)
