"""scikit-learn's 8 by 8 digits, for the examples that train a vision transformer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor


@dataclass(frozen=True)
class Digits:
    pixels: Tensor  # [images, 1, 8, 8]
    labels: Tensor

    @classmethod
    def split(cls) -> tuple["Digits", "Digits"]:
        """1,297 images for training and 500 for testing, the same whatever the seed."""
        data = load_digits()
        pixels = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
        order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))
        training, test = (cls(pixels[i], torch.tensor(data.target)[i]) for i in order.split(1297))
        return training, test

    def sample(self, size: int) -> "Digits":
        chosen = torch.randperm(len(self.labels))[:size]
        return Digits(self.pixels[chosen], self.labels[chosen])

    def inputs(self) -> dict[str, Tensor]:
        return {"pixel_values": self.pixels, "labels": self.labels}

    @torch.no_grad()
    def accuracy(self, model: Callable[[Tensor], Any]) -> float:
        """In percent."""
        return 100 * (model(self.pixels).logits.argmax(1) == self.labels).float().mean().item()
