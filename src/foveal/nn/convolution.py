"""The short causal convolution that precedes a delta rule."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foveal.ops.checks import check_count


class ShortConvolution(nn.Module):
    """Mixes each channel, less its `centre`, over `size` tokens. It starts as the identity."""

    def __init__(self, num_heads: int, head_dim: int, size: int) -> None:
        super().__init__()
        check_count("conv_size", size, 1)
        self.size = size
        self.centre = nn.Parameter(torch.zeros(num_heads, 1, head_dim))
        self.taps = nn.Parameter(torch.zeros(size, num_heads, 1, head_dim))  # The oldest first.
        nn.init.ones_(self.taps[-1])

    def forward(self, x: Tensor, length: int) -> Tensor:
        """The last `length` outputs for x [batch, heads, tokens, head_dim]."""
        x = last(x, length + self.size - 1) - self.centre
        y = x[:, :, :length] * self.taps[0]
        for shift in range(1, self.size):
            y = torch.addcmul(y, x[:, :, shift : shift + length], self.taps[shift])
        return y


def last(x: Tensor, count: int) -> Tensor:
    """The last `count` tokens of x [..., tokens, width], with zeros before the first."""
    missing = count - x.shape[-2]
    return pad(x, (0, 0, missing, 0)) if missing > 0 else x[..., -missing:, :]
