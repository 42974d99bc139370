"""The contextual memory of Memory Mosaics, with the kernels of `foveal.nn.kernels`.

As "Sparse Attention as Compact Kernel Regression" (arXiv 2601.22766) uses it. The form and initial
values of the blend and the scales are reconstructed, and the chunked sum and cached step are ours.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foveal.nn.causal import CausalLayer, Span, Tensors, take
from foveal.nn.heads import Heads
from foveal.nn.kernels import Kernel, check_kernel, regress
from foveal.nn.precision import unit, widened, without_autocast

CHUNK = 32


def leaky_sum(x: Tensor, rates: Tensor) -> Tensor:
    """y_t = x_t + exp(-rate) y_{t-1}, for x [batch, heads, tokens, width] and rates [heads, 1, 1].

    Chunks are summed alone, and their totals by recursion. No exponent is positive, so no length
    overflows.
    """
    length = x.shape[2]
    steps = torch.arange(min(length, CHUNK), device=x.device)
    lags = steps[:, None] - steps
    decays = (-rates * lags.clamp(min=0)).exp().tril()
    if length <= CHUNK:
        return decays @ x
    chunks = decays[:, None] @ pad(x, (0, 0, 0, -length % CHUNK)).unflatten(2, (-1, CHUNK))
    before = pad(leaky_sum(chunks[:, :, :-1, -1], rates * CHUNK), (0, 0, 1, 0))
    faded = (-rates * (steps + 1)).exp()[..., None] * before[:, :, :, None]
    return torch.flatten(chunks + faded, 2, 3)[:, :, :length]


class MemoryMosaic(CausalLayer):
    """Recalls what followed earlier contexts that resemble the present one.

    Token t's key, which is also its query, is a leaky sum of projections up to t. Its value blends
    the projections of t and t + 1. Both are normalised, then scaled for each head. A token sees
    strictly earlier ones, so the first recalls zeros. The queries and RoPE of `heads` go unused.
    """

    def __init__(self, heads: Heads, *, kernel: Kernel = "softmax") -> None:
        super().__init__()
        check_kernel(kernel)
        self.heads, self.kernel = heads, kernel
        shape = (heads.num_heads, 1, 1)
        self.log_rate = nn.Parameter(torch.linspace(0.5, 5, heads.num_heads).log().view(shape))
        self.blend = nn.Parameter(torch.full(shape, 0.5))  # The next token's share.
        self.log_key_scale = nn.Parameter(torch.ones(shape))
        self.log_value_scale = nn.Parameter(torch.zeros(shape))

    def mix(self, x: Tensor, past: Tensors, span: Span) -> tuple[Tensor, Tensors]:
        heads = self.heads
        k, v = heads.repeat(heads.keys(x)), heads.repeat(heads.values(x))

        def after_last(name: str, new: Tensor) -> Tensor:
            return span.join(past.get(name, torch.zeros_like(new[:, :, :1])), widened(new))

        with without_autocast(x):
            sums = leaky_sum(after_last("last_sum", k), widened(self.log_rate).exp())
        plain = after_last("last_value", v)
        contexts = (unit(sums) * self.log_key_scale.exp()).to(k.dtype)
        blended = plain[:, :, :-1] + self.blend * plain.diff(dim=2)
        blended = (unit(blended) * self.log_value_scale.exp()).to(v.dtype)
        # Token t completes the pair of t - 1, so that pair is filed at t, and position 0 has none.
        k = span.join(past.get("keys"), contexts[:, :, :-1])
        v = span.join(past.get("values"), blended)
        y = regress(contexts[:, :, 1:], k, v, span, self.kernel, first=1)
        last = span.real.sum(1, keepdim=True)
        kept = {"last_sum": take(sums, last), "last_value": take(plain, last)}
        return heads.merge(y), kept | {"keys": span.latest(k), "values": span.latest(v)}

    def extra_repr(self) -> str:
        return f"kernel={self.kernel!r}"
