"""Choosing tokens by the rules of OpenAI's API."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foveal.engine.writing import COLDEST

Logits = NDArray[np.float32]  # [vocabulary]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Sampler:
    """For one choice. NumPy is several times faster than PyTorch on one row of logits."""

    def __init__(self, settings: Sampling, choice: int) -> None:
        self._settings = settings
        seed = None if settings.seed is None else [settings.seed % 2**64, choice]
        self._random = np.random.default_rng(seed)
        self._offsets: Logits | None = None
        self._seen: set[int] = set()

    def choose(self, logits: Logits) -> int:
        """The penalties count only the tokens that were chosen here, not the prompt's."""
        settings = self._settings
        if self._offsets is None:
            self._offsets = np.zeros_like(logits)
            self._offsets[list(settings.logit_bias)] = list(settings.logit_bias.values())
        scores = logits + self._offsets
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise FloatingPointError("the model's logits are not finite")
        if settings.temperature > COLDEST and settings.top_p > 0:
            token = self._draw(np.exp((scores - scores[token]) / settings.temperature))
        self._offsets[token] -= settings.frequency_penalty
        if token not in self._seen:
            self._seen.add(token)
            self._offsets[token] -= settings.presence_penalty
        return token

    def _draw(self, weights: Logits) -> int:
        top_p, total = self._settings.top_p, weights.sum(dtype=np.float64)
        order = None
        if top_p < 1:
            # The tokens below this hold less than 1 - top_p together, so they need no sorting.
            order = np.flatnonzero(weights >= (1 - top_p) * total / len(weights) / 2)
            order = order[np.argsort(-weights[order], kind="stable")]
            weights = weights[order]
        sums = weights.cumsum(dtype=np.float64)
        sums = sums if order is None else sums[: sums.searchsorted(top_p * total) + 1]
        at = int(sums.searchsorted(self._random.random() * sums[-1], side="right"))
        return at if order is None else int(order[at])


def log_probabilities(logits: Logits, token: int, count: int) -> list[tuple[int, float]]:
    """The model's own: of `token`, and then of the `count` likeliest tokens in order."""
    shifted = logits - logits.max()
    normaliser = np.log(np.exp(shifted).sum(dtype=np.float64))
    count = min(count, len(logits))
    top = np.argpartition(-logits, count - 1)[:count].tolist() if count else []
    top.sort(key=lambda i: (-logits[i], i))
    return [(i, float(shifted[i] - normaliser)) for i in (token, *top)]
