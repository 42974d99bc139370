"""Estimates the time that a step has left."""

import statistics
from typing import NamedTuple

from foveal.progress import Step

# Until there are timings to fit, assume that attention costs as much as the weights at this depth.
_PRIOR_DEPTH = 4096
_MIN_CHUNKS = 4
_WARM_UP = 0.04  # The share of a step that is left out of its pace, once as much again is done.


class _Point(NamedTuple):
    done: int
    time: float


class Clock:
    """Times one step, from the first report that has a total."""

    def __init__(self, now: float) -> None:
        self.began = now
        # Each is what was done, and when: at the start, after warming up, and of late.
        self._first: _Point | None = None
        self._warm: _Point | None = None
        self._last, self._gap = _Point(0, now), 0.0  # The gap is since the report before.
        self._prefill: PrefillClock | None = None

    def record(self, step: Step, now: float) -> None:
        point = _Point(step.done, now)
        if step.done != self._last.done or step.seconds_left is not None:
            self._last, self._gap = point, now - self._last.time
        if not step.total:
            return
        if self._first is None:
            self._first = point
            self._prefill = PrefillClock(step.total, step.done) if step.deepens else None
        elif self._prefill is not None:
            self._prefill.record(step.done, now - self._first.time)
        elif self._warm is None and step.done - self._first.done >= _WARM_UP * step.total:
            self._warm = point

    def remaining(self, step: Step, now: float) -> float | None:
        """In seconds, which count down between reports. None while there is nothing to go by."""
        waited = now - self._last.time
        if step.seconds_left is not None:
            return max(step.seconds_left - waited, 0)
        left = self._prefill.remaining() if self._prefill else self._at_even_pace(step.total or 0)
        # While a report is overdue, the work after it comes no nearer.
        return None if left is None else max(left - min(waited, self._gap), 0)

    def _at_even_pace(self, total: int) -> float | None:
        start, last = self._first, self._last
        if self._warm is not None and last.done - self._warm.done >= _WARM_UP * total:
            start = self._warm
        if start is None or last.done <= start.done:
            return None
        return (last.time - start.time) * (total - last.done) / (last.done - start.done)


class PrefillClock:
    """Fits seconds per token = base + slope * depth to the chunks so far."""

    def __init__(self, total: int, start: int = 0) -> None:
        self.total = total
        self._done, self._elapsed = start, 0.0
        self._depths: list[float] = []
        self._costs: list[float] = []

    def record(self, done: int, elapsed: float) -> None:
        if done <= self._done:  # A stored segment was damaged, so prefill started earlier.
            self._done, self._elapsed = done, elapsed
            return
        self._depths.append((self._done + done) / 2)
        self._costs.append((elapsed - self._elapsed) / (done - self._done))
        self._done, self._elapsed = done, elapsed

    def remaining(self) -> float | None:
        """In seconds, or None before the first chunk."""
        if not self._costs:
            return None
        # The first chunk also pays for warming up.
        depths, costs = self._depths[1:] or self._depths, self._costs[1:] or self._costs
        depth, cost = statistics.fmean(depths), statistics.fmean(costs)
        slope = cost / (_PRIOR_DEPTH + depth)
        if len(costs) >= _MIN_CHUNKS:
            slope = min(max(statistics.linear_regression(depths, costs).slope, 0), cost / depth)
        ahead = (self._done + self.total) / 2
        return (self.total - self._done) * (cost + slope * (ahead - depth))
