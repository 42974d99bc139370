"""InfiniteVL's hybrid of Gated DeltaNet and windowed attention (github.com/hustvl/InfiniteVL)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from foveal.errors import FovealError
from foveal.nn.attention import Attention
from foveal.nn.causal import CausalLayer, Span, Tensors, check_tokens
from foveal.nn.convolution import ShortConvolution
from foveal.nn.delta import DeltaGates, gated_delta_rule
from foveal.nn.heads import Heads
from foveal.nn.precision import unit
from foveal.ops.checks import check_count


class GatedDeltaNet(CausalLayer):
    """Short convolutions and SiLU on q, k and v, the gated delta rule, and a gated RMSNorm.

    There is no RoPE. Unlike InfiniteVL's mixer, it has the shapes of `heads`, with a state for each
    KV head, so that a conversion starts from the teacher's projections. It also skips padding.
    """

    input_scale: Tensor
    output_scale: Tensor

    def __init__(self, heads: Heads, *, conv_size: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.q_conv = ShortConvolution(heads.num_heads, heads.head_dim, conv_size)
        self.k_conv = ShortConvolution(heads.num_kv_heads, heads.head_dim, conv_size)
        self.v_conv = ShortConvolution(heads.num_kv_heads, heads.head_dim, conv_size)
        self.gates = DeltaGates(heads.dim, torch.logspace(-1.7, -0.2, heads.num_kv_heads))
        self.norm = nn.RMSNorm(heads.head_dim, eps=1e-6)
        self.output_gate = nn.Linear(heads.dim, heads.num_heads * heads.head_dim)
        nn.init.zeros_(self.output_gate.weight)
        nn.init.constant_(self.output_gate.bias, 0.2)
        self.register_buffer("input_scale", torch.ones(()))
        self.register_buffer("output_scale", torch.ones(()))

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Fits a start for pretrained `heads` to real inputs [batch, tokens, dim], without padding.

        It centres queries and keys, and scales the rest so that one learning rate suits all layers.
        """
        check_tokens(x)
        self.q_conv.calibrate(self.heads.queries(x))
        self.k_conv.calibrate(self.heads.keys(x))
        self.input_scale.copy_(2 / x.norm(dim=-1).mean().clamp(min=1e-4))
        self.output_scale.copy_(self.heads.values(x).std(correction=0))

    def mix(self, x: Tensor, past: Tensors, span: Span) -> tuple[Tensor, Tensors]:
        heads, kept = self.heads, {}

        def convolved(name: str, new: Tensor, convolution: ShortConvolution) -> Tensor:
            joined = span.join(past.get(name), new)
            kept[name] = span.latest(joined, convolution.size - 1)
            return silu(convolution(joined, span.length))

        q = unit(convolved("queries", heads.queries(x), self.q_conv))
        k = unit(convolved("keys", heads.keys(x), self.k_conv))
        v = convolved("values", heads.values(x), self.v_conv)
        x = x * self.input_scale
        log_decay, beta = (self.gates(x) * span.real[:, None, :, None]).unbind(-1)
        y, kept["memory"] = gated_delta_rule(q, k, v, log_decay, beta, past.get("memory"), scale=1)
        gate = silu(heads.split(self.output_gate(x))) * self.output_scale
        return heads.merge(self.norm(y) * gate), kept

    def scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For attention transfer: logits, √d · cosine without the decay, and the causal mask."""
        heads, length = self.heads, x.shape[1]
        q = unit(silu(self.q_conv(heads.queries(x), length)))
        k = unit(silu(self.k_conv(heads.keys(x), length)))
        steps = torch.arange(length, device=x.device)
        return q * heads.head_dim**0.5 @ heads.repeat(k).mT, steps <= steps[:, None]


def hybrid_layers(
    heads: Iterable[Heads], *, window: int, sinks: int = 0, every: int = 4
) -> list[CausalLayer]:
    """A layer around each of `heads`: `Attention` at 0, `every`, ..., and else `GatedDeltaNet`."""
    if isinstance(heads, Heads):
        raise FovealError("give one Heads for each layer, in a list")
    check_count("window", window, 1)
    check_count("every", every, 1)
    return [
        GatedDeltaNet(each) if depth % every else Attention(each, window=window, sinks=sinks)
        for depth, each in enumerate(heads)
    ]
