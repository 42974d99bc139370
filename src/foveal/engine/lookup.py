"""Drafts from the text itself, after prompt lookup decoding (Saxena, 2023).

Unlike there, the match is the longest that the text has, and each guess comes with its chance: on
a CPU a drafted token costs a part of a step, so a doubtful one is not worth verifying.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from foveal.engine.drafts import Guess
from foveal.engine.odds import Odds
from foveal.models.base import Floats

# How often a match goes on, for lengths of 1, 2-3, 4-7, 8-15, 16-31 and more.
_PRIORS = (0.15, 0.35, 0.6, 0.8, 0.9, 0.95)
_RESUMED = len(_PRIORS)  # The kind of a short match that takes up a quotation after a change.
_RESUMED_PRIOR = 0.7
_QUOTATION = 6  # A match of this many tokens.
_CHANGE = 12  # The most tokens that an edit is expected to leave out.


class Lookup:
    layers: Sequence[int] = ()
    lead = 0

    def __init__(self, prompt: Sequence[int]) -> None:
        self._ids, self._length = np.array(prompt, dtype=np.int32), len(prompt)
        # Where the answer's last token also stands, and how many of its last tokens end there.
        self._ends = self._lengths = np.empty(0, np.intp)
        self._best, self._matched, self._is_resumed = 0, 0, False
        self._quoted_to, self._since_quoted = 0, _CHANGE
        self._odds = Odds((*_PRIORS, _RESUMED_PRIOR))

    def add(self, token: int, state: Floats | None = None) -> None:
        if self._matched:  # Drafted or not, the guess can be scored.
            self._odds.record(self._kind(self._matched), int(self._ids[self._best + 1]) == token)
        ends = np.flatnonzero(self._ids[: self._length] == token)
        lengths = np.ones(len(ends), np.intp)
        if self._length == len(self._ids):
            self._ids = np.resize(self._ids, 2 * self._length + 1)
        self._ids[self._length] = token
        self._length += 1
        goes_on = self._ids[self._ends + 1] == token
        lengths[ends.searchsorted(self._ends[goes_on] + 1)] += self._lengths[goes_on]
        self._ends, self._lengths = ends, lengths
        self._choose()

    def guesses(self) -> Iterator[Guess]:
        following = self._ids[self._best + 1 : self._length] if self._matched else ()
        for length, token in enumerate(following, self._matched):
            yield int(token), self._odds[self._kind(length)]

    def _choose(self) -> None:
        """Of the longest matches, one just after the last quotation, or else the latest."""
        self._matched = int(self._lengths.max(initial=0))
        self._since_quoted += 1
        if not self._matched:
            return
        longest = self._ends[self._lengths == self._matched]
        after = int(longest[min(longest.searchsorted(self._quoted_to + 1), len(longest) - 1)])
        is_near = 0 < after - self._quoted_to <= _CHANGE
        self._is_resumed = is_near and self._since_quoted <= _CHANGE
        self._best = after if self._is_resumed else int(longest[-1])
        if self._matched >= _QUOTATION:
            self._quoted_to, self._since_quoted = self._best, 0

    def _kind(self, length: int) -> int:
        if self._is_resumed and length < _QUOTATION:
            return _RESUMED
        return min(length.bit_length(), len(_PRIORS)) - 1
