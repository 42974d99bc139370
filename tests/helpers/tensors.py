"""Float64 brute force, which shares no code with the package, and inputs to try against it."""

import math

import torch

from foveal.ops.attend import attend


def true_scores(query, keys):
    group = query.shape[1] // keys.shape[1]
    return query.double() @ keys.double().repeat_interleave(group, 1).mT


def visibility(query, keys, key_mask=None):
    queries, length = query.shape[2], keys.shape[2]
    visible = torch.ones(queries, length, dtype=torch.bool).tril(length - queries)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None]
    return visible.expand(*query.shape[:3], length)


def brute_force(query, keys, values, scale=None, key_mask=None, softcap=None, sinks=None):
    """Returns the output and the weights."""
    scores = true_scores(query, keys) * (query.shape[-1] ** -0.5 if scale is None else scale)
    visible = visibility(query, keys, key_mask)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].masked_fill(~visible, 0)
    if key_mask is not None:
        values = values.masked_fill(~key_mask[:, None, :, None], 0)
    group = query.shape[1] // keys.shape[1]
    return weights @ values.double().repeat_interleave(group, 1), weights


def relative_error(out, expected):
    """For each query head at each position."""
    return (out.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def check_promise(query, index, threshold=0.01, scale=None, key_mask=None, **rules):
    """Asserts that no heavy key was missed. Returns the output, its error and the exact keys."""
    out, exact = attend(query, index, threshold, scale, key_mask, audit=True, **rules)
    expected, weights = brute_force(query, index.keys, index.values, scale, key_mask, **rules)
    visible = visibility(query, index.keys, key_mask)
    missed = (weights >= threshold) & visible & ~exact
    assert not missed.any(), f"missed {int(missed.sum())} keys, up to {weights[missed].max():.4f}"
    assert not (exact & ~visible).any()
    return out, relative_error(out, expected), exact


def gaussian(batch=1, heads=4, kv_heads=2, queries=3, length=1500, dim=64, sharpness=3.0):
    """Queries, keys and values whose scaled scores have a deviation of `sharpness`."""
    query = torch.randn(batch, heads, queries, dim) * sharpness
    return query, *torch.randn(2, batch, kv_heads, length, dim)
