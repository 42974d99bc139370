"""The game that a judge's preferences among responses make, and its equilibrium. Needs no torch.

`preferences[i][j]` is the probability that response i beats response j when it is shown first.
"""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np

from foveal.decode.arrays import Floats, as_floats, one_each
from foveal.errors import FovealError

Judge = Callable[[str, list[str], list[str]], Any]


def judged(judge: Judge, prompt: str, responses: list[str]) -> Floats:
    """The preferences, from one call with every ordered pair."""
    preferences = np.full((len(responses), len(responses)), 0.5)
    if pairs := list(permutations(range(len(responses)), 2)):
        rows, columns = zip(*pairs, strict=True)
        wins = judge(prompt, [responses[i] for i in rows], [responses[j] for j in columns])
        preferences[rows, columns] = one_each("judge", wins, len(pairs))
    return preferences


def margins_of(preferences: object) -> Floats:
    """Each chance of winning over both orders, less one half."""
    matrix = as_floats("preferences", preferences)
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise FovealError(f"preferences must be a square matrix, not of shape {list(matrix.shape)}")
    if matrix.min() < 0 or matrix.max() > 1:
        raise FovealError(
            f"preferences must be probabilities, but run from {matrix.min():g} to "
            f"{matrix.max():g}; pass differences of scores through a sigmoid"
        )
    return (matrix - matrix.T) / 2


def equilibrium(preferences: object) -> Floats:
    """A mixture [n] that no response beats more than half the time, by linear programming."""
    margins = margins_of(preferences)
    count, largest = len(margins), margins.max()
    if not largest:  # Every mixture is an equilibrium.
        return np.full(count, 1 / count)
    from scipy.optimize import linprog

    # The variables are the mixture and the most that any response gains against it. The solver's
    # tolerances are absolute, so a hesitant judge's margins are scaled up.
    result = linprog(
        np.append(np.zeros(count), 1),
        A_ub=np.column_stack([margins / largest, -np.ones(count)]),
        b_ub=np.zeros(count),
        A_eq=[np.append(np.ones(count), 0)],
        b_eq=[1],
        bounds=[(0, None)] * count + [(None, None)],
    )
    if not result.success:
        raise FovealError(f"the linear program failed ({result.message}); try nash_mirror_descent")
    mixture: Floats = result.x[:count].clip(min=0)
    mixture /= mixture.sum()
    return mixture
