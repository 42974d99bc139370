"""What each kind of the engine's work costs in seconds, as fitted to the steps so far."""

from typing import NamedTuple

import numpy as np


class Load(NamedTuple):
    """An amount of work. A depth is summed over its tokens, each of which attends to that many."""

    read: float = 0  # Tokens of prompts.
    read_depth: float = 0
    passes: float = 0  # Those that only decode, and so read all weights for a few tokens.
    written: float = 0  # Tokens of answers.
    written_depth: float = 0


# Each kind's usual cost, in the time that a shallow token of a prompt takes.
_USUAL = np.array(Load(1, 1 / 16384, 14, 2.5, 1 / 2048))
_TRUST = 0.005  # In the usual costs, as a share of all work seen. It settles what that leaves open.
_FURTHEST = 5  # The factor by which a kind may differ from its usual cost.


class Costs:
    """A ridge regression of each step's time on its load, drawn towards the usual proportions."""

    def __init__(self) -> None:
        self._products = np.zeros((len(_USUAL), len(_USUAL)))
        self._timed = np.zeros(len(_USUAL))
        self._units = self._seconds = 0.0

    def record(self, load: Load, seconds: float) -> None:
        units = _USUAL * load
        if size := float(units.sum()):  # Dividing by it makes a step count as much as it is long.
            self._products += np.outer(units, units) / size
            self._timed += units * seconds / size
            self._units, self._seconds = self._units + size, self._seconds + seconds

    def seconds(self, load: Load) -> float | None:
        """None before any work has been timed."""
        if not self._units:
            return None
        pace, ridge = self._seconds / self._units, _TRUST * self._units
        products = self._products + ridge * np.eye(len(_USUAL))
        paces = np.linalg.solve(products, self._timed + ridge * pace)
        return float(paces.clip(pace / _FURTHEST, pace * _FURTHEST) @ (_USUAL * load))
