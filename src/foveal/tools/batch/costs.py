"""What each kind of the engine's work costs in seconds, as fitted to the steps so far."""

from typing import NamedTuple

import numpy as np

from foveal.cache.index import IndexSpec
from foveal.models.base import Model
from foveal.models.native import NativeModel


class Load(NamedTuple):
    """An amount of work. A depth is summed over its tokens, each of which attends to that many."""

    read: float = 0  # Tokens of prompts.
    read_depth: float = 0
    passes: float = 0  # Each reads all weights, however few its tokens.
    written: float = 0  # Tokens of answers.
    written_depth: float = 0


_USUAL_DEPTH = 16384
_TRUST = 0.005  # In the usual costs, as a share of all work seen. It settles what that leaves open.
_FURTHEST = 5  # The factor by which a kind may differ from its usual cost.


def doubling_depth(model: Model) -> float:
    """Where attention costs as much as the weights. Early jobs may all be too short to show it."""
    if not isinstance(model, NativeModel):
        return _USUAL_DEPTH
    indexes = sum(isinstance(layer, IndexSpec) for layer in model.cache_spec.layers)
    width: int = model.config["hidden_size"]
    return 1.2 * model.layer_weights_per_token / (width * max(indexes, 1))


class Costs:
    """A ridge regression of each step's time on its load, drawn towards the usual proportions.

    depth: the one at which a token of a prompt is expected to cost twice as much as the first
    """

    def __init__(self, depth: float) -> None:
        # In the time of that first token, from the speeds in docs/performance.md.
        self._usual = np.array(Load(1, 1 / depth, 14, 2.5, 8 / depth))
        self._products = np.zeros((len(Load()), len(Load())))
        self._timed = np.zeros(len(Load()))
        self._units = self._seconds = 0.0

    def record(self, load: Load, seconds: float) -> None:
        units = self._usual * load
        if size := float(units.sum()):  # Dividing by it makes a step count as much as it is long.
            self._products += np.outer(units, units) / size
            self._timed += units * seconds / size
            self._units, self._seconds = self._units + size, self._seconds + seconds

    def seconds(self, load: Load) -> float | None:
        """None before any work has been timed."""
        if not self._units:
            return None
        pace, ridge = self._seconds / self._units, _TRUST * self._units
        products = self._products + ridge * np.eye(len(Load()))
        paces = np.linalg.solve(products, self._timed + ridge * pace)
        return float(paces.clip(pace / _FURTHEST, pace * _FURTHEST) @ (self._usual * load))
