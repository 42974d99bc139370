"""InfiniteVL's hybrid of Gated DeltaNet and windowed attention."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, silu

from foveal.nn.attention import Attention
from foveal.nn.causal import CausalLayer, Span, Tensors
from foveal.nn.convolution import ShortConvolution
from foveal.nn.delta import DeltaGates, gated_delta_rule
from foveal.nn.heads import Heads
from foveal.ops.checks import check_count


class GatedDeltaNet(CausalLayer):
    def __init__(self, heads: Heads, *, conv_size: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.q_conv = ShortConvolution(heads.num_heads, heads.head_dim, conv_size)
        self.k_conv = ShortConvolution(heads.num_kv_heads, heads.head_dim, conv_size)
        self.v_conv = ShortConvolution(heads.num_kv_heads, heads.head_dim, conv_size)
        self.gates = DeltaGates(heads.dim, heads.num_kv_heads)
        self.norm = nn.RMSNorm(heads.head_dim, eps=1e-5)
        self.output_gate = nn.Linear(heads.dim, heads.num_heads * heads.head_dim)
        nn.init.zeros_(self.output_gate.weight)
        nn.init.constant_(self.output_gate.bias, 0.2)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        self.q_conv.centre.copy_(self.heads.queries(x).mean((0, 2))[:, None])
        self.k_conv.centre.copy_(self.heads.keys(x).mean((0, 2))[:, None])

    def mix(self, x: Tensor, past: Tensors, span: Span) -> tuple[Tensor, Tensors]:
        heads, kept = self.heads, {}

        def convolved(name: str, new: Tensor, convolution: ShortConvolution) -> Tensor:
            joined = span.join(past.get(name), new)
            kept[name] = span.latest(joined, convolution.size - 1)
            return silu(convolution(joined, span.length))

        q = normalize(convolved("queries", heads.queries(x), self.q_conv), dim=-1)
        k = normalize(convolved("keys", heads.keys(x), self.k_conv), dim=-1)
        v = convolved("values", heads.values(x), self.v_conv)
        log_decay, beta = (self.gates(x) * span.real[:, None, :, None]).unbind(-1)
        y, kept["memory"] = gated_delta_rule(q, k, v, log_decay, beta, past.get("memory"))
        return heads.merge(self.norm(y) * silu(heads.split(self.output_gate(x)))), kept


def hybrid_layers(
    heads: Iterable[Heads], *, window: int, sinks: int = 0, every: int = 4
) -> list[CausalLayer]:
    """A layer for each of `heads`: windowed `Attention` at 0, `every`, ..., else `GatedDeltaNet`."""
    check_count("window", window, 1)
    check_count("every", every, 1)
    return [
        GatedDeltaNet(each) if depth % every else Attention(each, window=window, sinks=sinks)
        for depth, each in enumerate(heads)
    ]
