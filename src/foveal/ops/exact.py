"""Exact attention in PyTorch, for calls that the index cannot serve."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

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
    # PyTorch's own causal masks give NaN unless the scale is positive.
    flash = (
        key_mask is None and scale > 0 and query.shape[2] > 1 and _has_flash(query, keys, values)
    )
    if flash and query.shape[2] == keys.shape[2]:
        return sdpa(query, keys, values, is_causal=True, scale=scale, enable_gqa=True)
    outputs, first = [], keys.shape[2] - query.shape[2]
    for chunk in query.split(_CHUNK, dim=2):
        positions = range(first, first + chunk.shape[2])
        seen, first = (keys[:, :, : positions.stop], values[:, :, : positions.stop]), positions.stop
        if flash:
            outputs.append(sdpa(chunk, *seen, _marker(positions), scale=scale, enable_gqa=True))
        else:
            outputs.append(_folded(chunk, *seen, positions, scale, key_mask))
    return torch.cat(outputs, dim=2)


def _has_flash(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    if not query.is_cuda:
        return False
    call = torch.backends.cuda.SDPAParams(query, keys, values, None, 0.0, False, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def _marker(positions: range) -> Tensor:
    """Causality in the form that flash attention takes."""
    from torch.nn.attention.bias import causal_lower_right  # It takes a second to import.

    return causal_lower_right(len(positions), positions.stop)


def _folded(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: range,
    scale: float,
    key_mask: Tensor | None,
) -> Tensor:
    """Takes a group's heads as more queries, since the kernels that take masks refuse GQA."""
    group, mask = query.shape[1] // keys.shape[1], None
    if key_mask is not None or len(positions) > 1:
        mask = causal_mask(positions, key_mask, query.device).repeat(1, 1, group, 1)
    rows = query.unflatten(1, (-1, group)).flatten(2, 3)
    return sdpa(rows, keys, values, mask, scale=scale).reshape(query.shape)
