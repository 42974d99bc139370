"""How often guesses turn out right."""

from collections.abc import Sequence

_PRIOR_WEIGHT = 6  # In guesses; after these, the answer's own record counts for more.


class Odds:
    """For each of some kinds of guess, from a first estimate and one answer's record."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._hits = [_PRIOR_WEIGHT * prior for prior in priors]
        self._tries = [_PRIOR_WEIGHT] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return self._hits[kind] / self._tries[kind]

    @property
    def overall(self) -> float:
        return sum(self._hits) / sum(self._tries)

    def record(self, kind: int, is_right: bool) -> None:
        self._hits[kind] += is_right
        self._tries[kind] += 1
