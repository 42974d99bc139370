"""Frozen-backbone linearization."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from foveal.nn.attention import banded, check_window, earliest
from foveal.nn.causal import CausalLayer, Span, Tensors
from foveal.nn.convolution import ShortConvolution, last
from foveal.nn.delta import DeltaGates, gated_delta_rule
from foveal.nn.heads import Heads


class LinearizedAttention(CausalLayer):
    def __init__(
        self, heads: Heads, *, window: int = 56, sinks: int = 8, conv_size: int = 4
    ) -> None:
        super().__init__()
        check_window(window, sinks)
        self.heads, self.window, self.sinks = heads, window, sinks
        self.q_conv = ShortConvolution(heads.num_heads, heads.head_dim, conv_size)
        self.k_conv = ShortConvolution(heads.num_kv_heads, heads.head_dim, conv_size)
        self.v_conv = ShortConvolution(heads.num_kv_heads, heads.head_dim, conv_size)
        self.gates = DeltaGates(heads.dim, heads.num_kv_heads)
        self.share = nn.Linear(heads.dim, heads.num_heads)
        nn.init.zeros_(self.share.weight)
        nn.init.constant_(self.share.bias, -3)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        self.q_conv.centre.copy_(self.heads.queries(x).mean((0, 2))[:, None])
        self.k_conv.centre.copy_(self.heads.keys(x).mean((0, 2))[:, None])

    def mix(self, x: Tensor, past: Tensors, span: Span) -> tuple[Tensor, Tensors]:
        heads, length, window = self.heads, span.length, self.window
        new = {
            "queries": heads.queries(x),
            "keys": heads.keys(x),
            "values": heads.values(x),
            "gates": self.gates(x),
        }
        joined = {name: span.join(past.get(name), tensor) for name, tensor in new.items()}
        tail = self.k_conv.size - 1
        limits = {"queries": tail, "keys": window + tail, "values": window + tail, "gates": window}
        kept = {name: span.latest(joined[name], limit) for name, limit in limits.items()}
        q, k, v, gates = joined.values()
        turned, first = heads.rotate(k, span.positions(k.shape[2] - length)), None
        if self.sinks:
            kept["sink_keys"] = earliest(
                past.get("sink_keys"), turned[:, :, -length:], span, self.sinks
            )
            kept["sink_values"] = earliest(past.get("sink_values"), new["values"], span, self.sinks)
            first = kept["sink_keys"], kept["sink_values"]
        y = banded(
            heads.rotate(new["queries"], span.positions()),
            turned,
            v,
            span,
            heads.scale,
            window,
            first,
        )
        active = (span.real & (span.positions() >= window + self.sinks))[:, None, :, None]
        log_decay, beta = (last(gates[:, :, :-window], length) * active).unbind(-1)
        far, kept["memory"] = gated_delta_rule(
            normalize(self.q_conv(q, length), dim=-1),
            normalize(self.k_conv(k[:, :, :-window], length), dim=-1),
            self.v_conv(v[:, :, :-window], length),
            log_decay,
            beta,
            past.get("memory"),
            scale=1.0,
        )
        return heads.merge(y + self.share(x).mT[..., None].sigmoid() * active * (far - y)), kept
