"""What went into a cache: which tokens, at which threshold."""

import torch
from torch import Tensor

UNKNOWN = -1  # For a token given as an embedding, or read while Foveal was disabled.


class Transcript:
    """It may run ahead of its cache, as after a failed call, so each method takes the length."""

    def __init__(self) -> None:
        self._rows: list[list[int]] = []
        self._thresholds: dict[float, int] = {}  # The first position that each was used at.

    def record(self, length: int, new: Tensor, threshold: float) -> None:
        """new: token ids, [batch, tokens], or embeddings, [batch, tokens, channels]"""
        self.fit(length)
        if len(self._rows) != len(new) or length == 0:
            self._rows = [[UNKNOWN] * length for _ in range(len(new))]
        ids = new.tolist() if new.ndim == 2 else [[UNKNOWN] * new.shape[1]] * len(new)
        for row, more in zip(self._rows, ids, strict=True):
            row += more
        self._thresholds.setdefault(threshold, length)

    def fit(self, length: int) -> None:
        known = len(self._rows[0]) if self._rows else 0
        if known == length:
            return
        self._rows = [row[:length] + [UNKNOWN] * (length - known) for row in self._rows]
        self._thresholds = {key: at for key, at in self._thresholds.items() if at < length}
        if known < length:  # The model's own attention read these.
            self._thresholds.setdefault(0.0, known)

    def select(self, rows: Tensor) -> None:
        if self._rows:
            chosen = torch.arange(len(self._rows))[torch.as_tensor(rows).cpu()]
            self._rows = [self._rows[row].copy() for row in chosen.tolist()]

    def repeat(self, times: int) -> None:
        self._rows = [row.copy() for row in self._rows for _ in range(times)]

    def ids(self, length: int) -> Tensor:
        """[batch, length]"""
        self.fit(length)
        return torch.tensor(self._rows or [[UNKNOWN] * length], dtype=torch.long, device="cpu")

    def thresholds(self, length: int) -> list[float]:
        self.fit(length)
        return sorted(self._thresholds)
