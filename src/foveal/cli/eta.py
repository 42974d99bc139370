"""Estimates the time that a step has left."""

import statistics

from foveal.progress import Step

# Until there are timings to fit, assume that attention costs as much as the weights at this depth.
_PRIOR_DEPTH = 4096
_MIN_CHUNKS = 4


class Clock:
    """Times one step, from the first report that has a total."""

    def __init__(self, now: float) -> None:
        self.began = self._reported_at = now
        self._first: tuple[int, float] | None = None  # What was done then, and the time.
        self._done = 0
        self._prefill: PrefillClock | None = None

    def record(self, step: Step, now: float) -> None:
        if step.done != self._done or step.seconds_left is not None:
            self._done, self._reported_at = step.done, now
        if not step.total:
            return
        if self._first is None:
            self._first = step.done, now
            self._prefill = PrefillClock(step.total, step.done) if step.deepens else None
        elif self._prefill is not None:
            self._prefill.record(step.done, now - self._first[1])

    def remaining(self, step: Step, now: float) -> float | None:
        """In seconds, which count down between reports. None while there is nothing to go by."""
        left = self._at_last_report(step) if step.seconds_left is None else step.seconds_left
        return None if left is None else max(left - (now - self._reported_at), 0)

    def _at_last_report(self, step: Step) -> float | None:
        if self._prefill is not None:
            return self._prefill.remaining()
        if self._first is None or not step.total or step.done <= self._first[0]:
            return None
        done, start = self._first
        return (self._reported_at - start) * (step.total - step.done) / (step.done - done)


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
