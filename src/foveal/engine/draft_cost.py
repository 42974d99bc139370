"""What a drafted token adds to a pass, as measured during one answer."""

import math
from collections import deque

_PRIOR_TOKENS = 4  # The first guess counts as much as this many drafted tokens.
# How much of the record each pass keeps. Passes without a draft let the first guess return, so that
# a slow moment cannot end drafting for good.
_KEPT_AFTER_DRAFT, _KEPT_AFTER_STEP = 0.9, 0.99
_LEAST_SHARE = 0.02


def usual_share(is_mixture: bool) -> float:
    """A drafted token's share of a step's time on a CPU. In a mixture, it brings more experts."""
    return 0.35 if is_mixture else 0.15


class DraftCost:
    """Stays at `share` until passes are recorded."""

    def __init__(self, share: float) -> None:
        self._prior, self._steps = share, deque[float](maxlen=3)
        self._extra = self._tokens = 0.0  # In steps, and the drafted tokens that took them.
        self.step_seconds = math.inf

    def share(self, answers: int = 1) -> float:
        """Of the time that one answer's token takes, in a pass that several answers share."""
        alone = (self._extra + _PRIOR_TOKENS * self._prior) / (self._tokens + _PRIOR_TOKENS)
        alone = max(alone, min(self._prior, _LEAST_SHARE))
        return alone * answers / (1 + alone * (answers - 1))

    def record(self, drafted: int, seconds: float) -> None:
        kept = _KEPT_AFTER_DRAFT if drafted else _KEPT_AFTER_STEP
        self._extra, self._tokens = kept * self._extra, kept * self._tokens
        if not drafted:
            self._steps.append(seconds)
            self.step_seconds = sorted(self._steps)[(len(self._steps) - 1) // 2]
        elif self._steps:
            # No pass takes longer than its tokens would one by one, unless the machine was busy.
            self._extra += min(seconds / self.step_seconds - 1, drafted)
            self._tokens += drafted
