"""The time left in reading every part, from what reading and writing have cost so far."""

import time
from collections.abc import Sequence
from itertools import accumulate

_DOUBLING_DEPTH = 4096  # Where a token costs twice as much to read as the first.
_WRITING_COST = 16  # Of a token, in tokens read. It is used only until a note has been timed.


def _work(start: int, stop: int) -> float:
    return (stop - start) * (1 + (start + stop) / 2 / _DOUBLING_DEPTH)


class Pace:
    """Takes the tokens of each part, and the most in a note."""

    def __init__(self, parts: Sequence[int], note_tokens: int) -> None:
        # For each part, the work of reading those after it.
        self._later = [*accumulate((_work(0, x) for x in parts[:0:-1]), initial=0.0)][::-1]
        self._guessed_note = _WRITING_COST * note_tokens / 2
        self._read: int | None = None  # Of the part that is under way.
        self._rest = 0.0  # The work of reading the rest of it.
        self._unstored = 1.0  # Its share that was not cached, as the later ones' is taken to be.
        self._work = self._reading_seconds = self._writing_seconds = 0.0
        self._notes, self._reported = 0, time.perf_counter()

    def reading(self, read: int, total: int) -> None:
        """A part's first report tells what was cached."""
        if self._read is None:
            self._unstored = _work(read, total) / _work(0, total)
            self._writing_seconds += self._lap()  # Its prompt was made, or its cache restored.
        else:
            self._work += _work(self._read, max(read, self._read))
            self._reading_seconds += self._lap()
        self._read, self._rest = read, _work(read, total)

    def noted(self) -> None:
        self._writing_seconds += self._lap()
        self._read, self._rest, self._notes = None, 0.0, self._notes + 1

    def seconds_left(self) -> float | None:
        """None while there is nothing to go by."""
        if not self._work:
            return None
        pace, notes = self._reading_seconds / self._work, self._notes
        note = self._writing_seconds / notes if notes else self._guessed_note * pace
        begun = notes if self._read is not None else notes - 1
        work = self._rest + self._unstored * self._later[begun]
        return work * pace + (len(self._later) - notes) * note

    def _lap(self) -> float:
        before, self._reported = self._reported, time.perf_counter()
        return self._reported - before
