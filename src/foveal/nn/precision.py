"""Keeps the steps that 16 bits would ruin in float32 or better."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def wide_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    return x.to(wide_type(x))


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


def unit(x: Tensor) -> Tensor:
    """Of length 1 along the last axis. Tiny vectors stay short: their gradient would overflow."""
    return normalize(widened(x), dim=-1, eps=1e-3).to(x.dtype)
