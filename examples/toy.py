"""A small transformer, a training loop and a character corpus, for the from-scratch examples."""

import math
import statistics
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from foveal.engine.sample import reference_text


class Block(nn.Module):
    """Pre-norm attention and MLP. Further arguments go to the layer."""

    def __init__(self, layer: nn.Module, dim: int) -> None:
        super().__init__()
        self.norm, self.layer = nn.RMSNorm(dim), layer
        self.mlp = nn.Sequential(
            nn.RMSNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )

    def forward(self, x: Tensor, *args: object, **options: object) -> Tensor:
        y = self.layer(self.norm(x), *args, **options)
        x = x + (y[0] if isinstance(y, tuple) else y)
        return x + self.mlp(x)


class Characters:
    """Python's reference documentation as ASCII codes. The last tenth is held out."""

    VOCABULARY = 128

    def __init__(self) -> None:
        codes = torch.tensor(list(reference_text().encode("ascii", "replace")))
        self.training, self.held_out = codes.split(len(codes) * 9 // 10)

    def batch(self, size: int, length: int) -> Tensor:
        """[size, length + 1], from random places."""
        starts = torch.randint(len(self.training) - length, (size, 1))
        return self.training[starts + torch.arange(length + 1)]

    def test_batch(self, size: int, length: int) -> Tensor:
        starts = torch.linspace(0, len(self.held_out) - length - 1, size).long()
        return self.held_out[starts[:, None] + torch.arange(length + 1)]


def language_model(layers: Iterable[nn.Module], dim: int) -> nn.Module:
    size = Characters.VOCABULARY
    blocks = (Block(layer, dim) for layer in layers)
    return nn.Sequential(nn.Embedding(size, dim), *blocks, nn.RMSNorm(dim), nn.Linear(dim, size))


def next_token_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def train(model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float = 3e-3) -> None:
    """AdamW, with a warm-up and a cosine decay. `loss` draws its own batch."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(parameters, rate, weight_decay=0.01, fused=True)
    for step in range(steps):
        warm, decay = min(1, 20 * (step + 1) / steps), (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.param_groups[0]["lr"] = rate * warm * decay
        optimiser.zero_grad()
        with torch.enable_grad():
            loss().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()


def over_seeds(values: Iterable[float], digits: int = 3) -> str:
    """Mean ± standard deviation."""
    values = list(values)
    spread = statistics.stdev(values) if len(values) > 1 else 0.0
    return f"{statistics.fmean(values):.{digits}f} ± {spread:.{digits}f}"
