"""MiTA, Mixture-of-Top-k Attention (https://github.com/QishuaiWen/MiTA), for encoders.

Queries are pooled into landmarks. Each landmark attends to all keys, which gives one entry of a
shared expert, and its top keys form a routed expert. A query takes one softmax over the shared
expert and the routed expert of the landmark that it matches best.

Unlike the authors' code, this keeps class tokens and padding out of the landmarks, lets class
tokens attend exactly, and scales the shared logits once. `shared="remainder"` is our own.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from foveal.errors import FovealError
from foveal.nn.causal import check_tokens
from foveal.nn.grouped import attend_in_groups
from foveal.nn.heads import Heads
from foveal.ops.checks import check_count, check_scale

Landmarks = int | tuple[int, int]
Shared = Literal["landmarks", "remainder"] | None


def mita_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    landmarks: Landmarks = (5, 5),
    top_k: int = 25,
    shared: Shared = "landmarks",
    shared_scale: float | None = None,
    grid: tuple[int, int] | None = None,
    special_tokens: int = 0,
    route_special: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Non-causal self-attention on [batch, heads, tokens, head_dim], with fewer KV heads allowed.

    The tokens are `special_tokens` (class and register tokens), then patches, row by row in a
    `grid` of (rows, columns). A pair of `landmarks` pools that grid; a number pools a sequence.
    Special tokens attend to all keys, unless `route_special`. `mask` is bool [batch, tokens],
    False at padding, which gives zeros.

    `shared` is what a query sees beside its routed keys: the paper's expert of "landmarks", with
    logits scaled by `shared_scale`; one entry for the "remainder" of the keys, which approximates
    softmax attention and so suits pretrained weights; or None.
    """
    check_options(landmarks, top_k, shared, shared_scale)
    _check_tensors(query, key, value, mask)
    _, heads, tokens, width = query.shape
    scale = width**-0.5 if scale is None else scale
    check_scale(scale)
    real = query.new_ones(1, tokens, dtype=torch.bool) if mask is None else mask
    cells = _cells(real, landmarks, grid, special_tokens)
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    if mask is not None:
        query, key, value = (x.masked_fill(~mask[:, None, :, None], 0) for x in (query, key, value))

    sizes = cells.sum(-1)[:, None, :, None]
    pooled = (cells[:, None].to(query.dtype) / sizes.clamp(min=1)) @ query
    query, key, value = (x.to(pooled.dtype) for x in (query, key, value))  # Under autocast.
    lowest, exact = torch.finfo(query.dtype).min, 0 if route_special else special_tokens
    bias = query.new_zeros(real.shape).masked_fill(~real, lowest)[:, None, None]
    matches, scores = query[:, :, exact:] @ pooled.mT, pooled * scale @ key.mT
    if mask is not None:
        matches = matches.masked_fill(sizes.mT == 0, -torch.inf)
        scores = scores.masked_fill(~mask[:, None, None], lowest)
    members = scores.topk(min(top_k, tokens), sorted=False).indices
    biases = bias.take_along_dim(members, dim=3)

    # The shared entries become further tokens, which join the routed experts as members.
    keys, values = key, value
    extra = tokens + torch.arange(pooled.shape[2], device=query.device)
    if shared == "landmarks":
        ratio = 1.0 if shared_scale is None else shared_scale / scale
        keys = torch.cat([key, pooled * ratio], 2)
        values = torch.cat([value, scores.softmax(-1) @ value], 2)
        members = _joined(members, extra)
        biases = _joined(biases, bias.new_zeros(sizes.mT.shape).masked_fill(sizes.mT == 0, lowest))
    elif shared == "remainder":
        # For any weights w, log sum exp(logits) >= w . logits + entropy(w). The landmark's own
        # weights make that tight at the landmark, and so nearly tight for the queries near it.
        weights = scores.scatter(3, members, lowest).softmax(-1)
        entropy = -(weights * weights.clamp(min=torch.finfo(weights.dtype).tiny).log()).sum(-1)
        nothing_left = (real.sum(1) <= top_k)[:, None, None]
        keys, values = (torch.cat([x, weights @ x], 2) for x in (key, value))
        members = _joined(members, extra[:, None])
        biases = _joined(biases, entropy.masked_fill(nothing_left, lowest)[..., None])
    needed = biases if mask is not None or shared == "remainder" else None
    y = attend_in_groups(
        query[:, :, exact:], keys, values, matches.argmax(-1), members, needed, scale
    )
    if exact:
        y = torch.cat([sdpa(query[:, :, :exact], key, value, bias, scale=scale), y], 2)
    return y if mask is None else y.masked_fill(~mask[:, None, :, None], 0)


class MiTA(nn.Module):
    """A non-causal layer with no parameters beyond its `Heads`. See `mita_attention`.

    RoPE, if the heads have it, counts real tokens in order; images usually want `rope=None`.
    """

    def __init__(
        self,
        heads: Heads,
        *,
        landmarks: Landmarks = (5, 5),
        top_k: int = 25,
        shared: Shared = "landmarks",
        shared_scale: float | None = None,
        special_tokens: int = 0,
        route_special: bool = False,
    ) -> None:
        super().__init__()
        check_options(landmarks, top_k, shared, shared_scale)
        check_count("special_tokens", special_tokens, 0)
        self.heads, self.landmarks, self.top_k = heads, landmarks, top_k
        self.shared, self.shared_scale = shared, shared_scale
        self.special_tokens, self.route_special = special_tokens, route_special

    def forward(
        self, x: Tensor, *, grid: tuple[int, int] | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """[batch, tokens, dim] to the same. `mask` is False at padding, which gives zeros."""
        check_tokens(x, mask)
        heads = self.heads
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
        x, positions = x.masked_fill(~real[..., None], 0), real.cumsum(1) - 1
        y = mita_attention(
            heads.rotate(heads.queries(x), positions),
            heads.rotate(heads.keys(x), positions),
            heads.values(x),
            landmarks=self.landmarks,
            top_k=self.top_k,
            shared=self.shared,
            shared_scale=self.shared_scale,
            grid=grid,
            special_tokens=self.special_tokens,
            route_special=self.route_special,
            mask=mask,
            scale=heads.scale,
        )
        return heads.merge(y).masked_fill(~real[..., None], 0)


def _joined(x: Tensor, more: Tensor) -> Tensor:
    return torch.cat([x, more.to(x.dtype).expand(*x.shape[:3], -1)], 3)


def _cells(
    real: Tensor, landmarks: Landmarks, grid: tuple[int, int] | None, special_tokens: int
) -> Tensor:
    """Bool [batch, landmarks, tokens]: the tokens that each landmark pools."""
    check_count("special_tokens", special_tokens, 0)
    patches = real.shape[1] - special_tokens
    if patches < 1:
        raise FovealError(f"{special_tokens} special tokens leave none of {real.shape[1]} to pool")
    if grid is not None:
        _check_pair("grid", grid)
        if grid[0] * grid[1] != patches:
            raise FovealError(
                f"a grid of {grid[0]} by {grid[1]} and {special_tokens} special tokens do not make "
                f"{real.shape[1]} tokens: count class and register tokens in special_tokens"
            )
    if isinstance(landmarks, int):
        landmarks, grid = (1, landmarks), (1, patches)
    elif grid is None:
        raise FovealError(
            f"landmarks={landmarks} pools an image: give grid=(rows, columns), "
            f"or one number of landmarks for a sequence"
        )
    real = real[:, special_tokens:].unflatten(1, grid)
    rows, columns = _bins(real.any(2), landmarks[0]), _bins(real.any(1), landmarks[1])
    cells = rows[:, :, None, :, None] & columns[:, None, :, None, :] & real[:, None, None]
    return pad(cells.flatten(3).flatten(1, 2), (special_tokens, 0))


def _bins(real: Tensor, count: int) -> Tensor:
    """[batch, count, length]: the bins of adaptive pooling, laid over real positions alone."""
    rank, total = real.cumsum(1)[:, None] - 1, real.sum(1)[:, None, None]
    index = torch.arange(count, device=real.device)[:, None]
    return ((rank + 1) * count > index * total) & (rank * count < (index + 1) * total)


def check_options(
    landmarks: Landmarks, top_k: int, shared: Shared, shared_scale: float | None
) -> None:
    if isinstance(landmarks, int):
        check_count("landmarks", landmarks, 1)
    else:
        _check_pair("landmarks", landmarks)
    check_count("top_k", top_k, 0 if shared else 1, "" if shared else " without the shared expert")
    if shared not in ("landmarks", "remainder", None):
        raise FovealError(f'shared must be "landmarks", "remainder" or None, not {shared!r}')
    if shared_scale is not None:
        if shared != "landmarks":
            raise FovealError('shared_scale applies only with shared="landmarks"')
        check_scale(shared_scale)


def _check_pair(name: str, pair: object) -> None:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise FovealError(f"{name} must be (rows, columns), not {pair!r}")
    for count in pair:
        check_count(f"each side of {name}", count, 1)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    shapes = [list(x.shape) for x in (query, key, value)]
    if (
        any(len(shape) != 4 or 0 in shape for shape in shapes)
        or query[:, 0].shape != key[:, 0].shape
        or key.shape[:3] != value.shape[:3]
        or query.shape[1] % key.shape[1]
    ):
        raise FovealError(
            f"query, key and value must be [batch, heads, tokens, head_dim] for the same tokens, "
            f"with KV heads that divide the query heads; got {shapes}"
        )
    check_tokens(query[:, 0], mask)
