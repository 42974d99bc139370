"""Adds up where an answer looks in its prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# These three were chosen on the tuning questions of benchmarks/sources.py.
_SKIPPED_LAYERS = 1 / 3  # The first layers look at neighbours and at repeats of the last token.
_LEAST_WEIGHT = 0.1  # A head with no heavier key is not looking at any one place.
_COPYING = 5  # For a key that is the token being written, as in retrieval heads (Wu et al., 2024).

_PENDING_TOKENS = 64  # Adding each token alone would cost more than finding its keys does.


class Tally:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._prompt, self._votes = np.array(prompt), np.zeros(len(prompt))
        self._pending: list[tuple[int, NDArray[np.void]]] = []

    def add(self, token: int, found: NDArray[np.void]) -> None:
        """`found` is a `Watch`'s row for the position that chose `token`: [layers, heads]."""
        self._pending.append((token, found))
        if len(self._pending) == _PENDING_TOKENS:
            self._count_pending()

    def votes(self) -> NDArray[np.float64]:
        """For each position of the prompt."""
        self._count_pending()
        return self._votes

    def _count_pending(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        tokens, rows = zip(*pending, strict=True)
        found = np.stack(rows)[:, int(_SKIPPED_LAYERS * len(rows[0])) :]
        heavy = np.nonzero(found["weight"] >= _LEAST_WEIGHT)
        keys, weights = found["key"][heavy], found["weight"][heavy]
        is_copied = self._prompt[keys] == np.array(tokens)[heavy[0]]
        np.add.at(self._votes, keys, np.where(is_copied, _COPYING * weights, weights))
