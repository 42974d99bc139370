"""Checks attention calls against float64 brute force."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.ops.attend import attend
from foveal.ops.exact import causal_mask
from foveal.ops.index import KVIndex
from foveal.ops.native import lib

_QUERIES = 4  # The last of each call; brute force on all would be quadratic.


@dataclass
class Audit:
    threshold: float
    queries: int = 0  # Each head at a position counts as one.
    heavy_keys: int = 0  # Those whose true weight reaches the threshold.
    missed_keys: int = 0  # The heavy ones that were not attended exactly.
    total_error: float = 0.0

    @property
    def mean_error(self) -> float | None:
        """Of a head's output, relative to its norm."""
        return self.total_error / self.queries if self.queries else None

    def observe(
        self,
        query: Tensor,
        index: KVIndex,
        scale: float,
        out: Tensor,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> None:
        """Takes an unmasked call's arguments and its output, [batch, heads, queries, head_dim]."""
        length = len(index)
        count = min(_QUERIES, query.shape[2], length - lib.DENSE_BEFORE)
        if count <= 0:
            return
        query, out = query[:, :, -count:], out[:, :, -count:]
        # Picks do not depend on the other queries of a call, so these are the ones it made.
        _, exact = attend(
            query, index, self.threshold, scale, None, softcap=softcap, sinks=sinks, audit=True
        )
        assert exact is not None
        keys, values = index.keys.double(), index.values.double()
        grouped = query.double().reshape(*keys.shape[:2], -1, query.shape[3])
        scores = (grouped @ keys.mT).view(exact.shape) * scale
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        visible = causal_mask(range(length - count, length), None, query.device)
        weights = scores.masked_fill_(~visible, -math.inf).softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
        expected = (weights.view(*keys.shape[:2], -1, length) @ values).view(out.shape)
        heavy = (weights >= self.threshold) & visible
        size = expected.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
        self.queries += size.numel()
        self.heavy_keys += int(heavy.sum())
        self.missed_keys += int((heavy & ~exact).sum())
        self.total_error += float(((out - expected).norm(dim=-1) / size).sum())
