"""Orthros (arXiv:2610.13735): linear prefill, with full attention wherever logits are needed.

Two streams share a model's weights. The base stream covers every token, attends within a window
and makes all keys and values. The output stream exists only at the tokens that need logits, and
attends to everything. Each has its own affine map of the queries.

This follows third-party descriptions of the paper. Turning the queries after the affine map is our
reconstruction, and `sinks` is our addition: pretrained models fail in a window without them.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from foveal.errors import FovealError
from foveal.nn.attention import banded, check_window, dense
from foveal.nn.causal import CausalLayer, Packing, Span, State, Tensors, check_state, take
from foveal.nn.heads import Heads


class _Affine(nn.Module):
    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads.num_heads, 1, heads.head_dim))
        self.bias = nn.Parameter(torch.zeros(heads.num_heads, 1, heads.head_dim))

    def forward(self, q: Tensor) -> Tensor:
        return torch.addcmul(self.bias, self.weight, q)


class OrthrosAttention(CausalLayer):
    """Calling it advances the base stream, and `read` then serves the output stream.

    The state keeps every key and value: Orthros saves time, not memory. With no `window`, the
    base stream sees them all too.
    """

    def __init__(self, heads: Heads, *, window: int | None = 128, sinks: int = 0) -> None:
        super().__init__()
        check_window(window, sinks)
        self.heads, self.window, self.sinks = heads, window, sinks
        self.base, self.output = _Affine(heads), _Affine(heads)

    def mix(self, x: Tensor, past: Tensors, span: Span) -> tuple[Tensor, Tensors]:
        heads, positions = self.heads, span.positions()
        q = heads.rotate(self.base(heads.queries(x)), positions)
        k = span.join(past.get("keys"), heads.rotate(heads.keys(x), positions))
        v = span.join(past.get("values"), heads.values(x))
        first = None
        if self.sinks:
            origins = k.shape[2] - span.length - positions[:, :1]
            columns = origins + torch.arange(self.sinks, device=x.device)
            first = take(k, columns), take(v, columns)
        if self.window is None:
            y = dense(q, k, v, span, heads.scale)
        else:
            y = banded(q, k, v, span, heads.scale, self.window, first)
        return heads.merge(y), {"keys": span.latest(k), "values": span.latest(v)}

    def read(self, x: Tensor, state: State, *, mask: Tensor | None = None) -> Tensor:
        """Full attention for the output stream x [batch, n, dim], at the last n tokens of `state`.

        `mask` is those tokens' part of the base stream's.
        """
        packing, heads = Packing.of(x, mask), self.heads
        check_state(state, x)
        starts = tuple(seen - n for seen, n in zip(state.seen, packing.counts, strict=True))
        if min(starts) < 0:
            raise FovealError("the output stream is ahead; call the layer on the base stream first")
        span = Span(starts, packing.counts, x.shape[1], x.device)
        k, v, query_at = state.tensors["keys"], state.tensors["values"], span.positions()
        q = heads.rotate(self.output(heads.queries(packing.pack(x))), query_at)
        if span.is_padded:
            ends = torch.tensor(state.seen, device=x.device).view(-1, 1, 1, 1)
            key_at = ends + torch.arange(-k.shape[2], 0, device=x.device)
            seen = (key_at >= 0) & (key_at <= query_at[:, None, :, None])
            y = sdpa(q, k, v, seen, scale=heads.scale, enable_gqa=True)
        else:
            y = dense(q, k, v, span, heads.scale)
        return packing.unpack(heads.merge(y))

    def scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For attention transfer: the output stream's logits, and the keys that it sees."""
        return self.heads.causal_scores(self.output(self.heads.queries(x)), self.heads.keys(x))
