"""Works out which stored segments hold the longest beginning of a prompt."""

import hashlib
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from foveal.engine.store.clients import reusable
from foveal.engine.store.folder import Segment
from foveal.engine.tokens import common_prefix


@dataclass(frozen=True)
class Step:
    segment: Segment
    reach: int  # Up to where the segment's tokens are the prompt's.


class PrefixMatch:
    """The stored beginning of one prompt, as `steps` to restore in order."""

    def __init__(self, key: str, client: str, ids: Sequence[int]) -> None:
        self.key, self.client, self.ids = key, client, ids
        self.steps: list[Step] = []
        self.unusable: set[Segment] = set()
        self.can_save = True  # False once the store has failed this prompt.
        self._digests = _PrefixDigests(ids)
        self._considered: set[Segment] = set()  # Those from which `steps` was chosen.
        self._furthest = 0  # The end of the last of them that continues the prompt's tokens.

    @property
    def length(self) -> int:
        return self.steps[-1].reach if self.steps else 0

    def update(
        self,
        stored: Iterable[Segment],
        tokens_of: Callable[[Segment], Sequence[int]],
        allow_parts: bool,
    ) -> bool:
        """Chooses the steps again, and returns True, if the usable segments have changed.

        With `allow_parts`, a segment also serves if only its first tokens are the prompt's.
        """
        ids, key = self.ids, self.key
        candidates = {
            s for s in stored if s.key == key and s.start < len(ids) and s.first == ids[s.start]
        }
        candidates -= self.unusable
        if candidates == self._considered:
            return False
        self.steps = self._longest_route(candidates, tokens_of, allow_parts)
        self._considered = candidates
        return True

    def next_segment(self, stop: int) -> Segment:
        start, digests = self.length, self._digests
        return Segment(self.key, start, stop, self.ids[start], digests[start], digests[stop])

    def append(self, segment: Segment) -> None:
        """Adds what `next_segment` gave, once it is stored."""
        self.steps.append(Step(segment, segment.stop))
        if segment.stop >= self._furthest:  # Otherwise it may close a gap before stored ones.
            self._considered.add(segment)
        self.unusable.discard(segment)

    def ends(self) -> Iterator[Segment]:
        """The segments whose use does not show in the name of the one that follows."""
        segments = [step.segment for step in self.steps]
        yield from (a for a, b in pairwise(segments) if a.own != b.parent)
        yield from segments[-1:]

    def _longest_route(
        self,
        candidates: Iterable[Segment],
        tokens_of: Callable[[Segment], Sequence[int]],
        allow_parts: bool,
    ) -> list[Step]:
        ids, digests = self.ids, self._digests
        in_order = sorted(candidates, key=lambda s: s.start)  # The digests are taken in one pass.
        usable = [s for s in in_order if digests[s.start] == s.parent]
        self._furthest = max((s.stop for s in usable), default=0)
        whole = {s for s in usable if s.stop <= len(ids) and digests[s.stop] == s.own}
        # For each length that can be reached: the last step, and the length that it builds on.
        last_steps: dict[int, tuple[Step, int]] = {}
        longest = 0
        # Whole matches go first: they are known by name, and spare opening their rivals.
        for segment in sorted(usable, key=lambda s: (s.start, s not in whole, s.stop)):
            base = longest if allow_parts else segment.start
            is_reached = base == 0 or base in last_steps
            if not is_reached or not segment.start <= base < min(segment.stop, len(ids)):
                continue
            reach = segment.stop if segment in whole else 0
            if segment not in whole and allow_parts:
                shared = common_prefix(tokens_of(segment), ids[segment.start : segment.stop])
                reach = reusable(segment.start + shared, self.client)
            if reach > base:
                last_steps.setdefault(reach, (Step(segment, reach), base))
                longest = max(longest, reach)
        route: list[Step] = []
        while longest:
            step, longest = last_steps[longest]
            if not route or step.segment.start < route[-1].segment.start:
                route.append(step)
        return route[::-1]


def stored_texts(
    segments: Iterable[Segment], tokens_of: Callable[[Segment], Sequence[int]]
) -> Iterator[list[int]]:
    """Joins segments of one key into the texts that they hold, each as far as it goes."""
    starting: dict[int, dict[str, list[Segment]]] = {}  # By their start, and then their parent.
    for segment in segments:
        starting.setdefault(segment.start, {}).setdefault(segment.parent, []).append(segment)
    starts = sorted(starting)
    pending: list[tuple[list[int], Segment]] = []

    def push_followers(text: list[int], first: int) -> bool:
        """Those that branch off from this length on. True if one goes on from the text's end."""
        digests, followers = _PrefixDigests(text), []
        for start in starts[bisect_left(starts, first) : bisect_right(starts, len(text))]:
            followers += starting[start].pop(digests[start], [])
        pending.extend((text, segment) for segment in followers)
        return any(segment.start == len(text) for segment in followers)

    push_followers([], 0)
    while pending:
        before, segment = pending.pop()
        text = [*before[: segment.start], *tokens_of(segment)]
        if not push_followers(text, segment.start + 1):
            yield text


class _PrefixDigests:
    """The digest of a text's first tokens, by their number. Each builds on the nearest before."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._tokens = np.array(ids, "<i8")
        self._states = {0: hashlib.blake2b(digest_size=16)}
        self._lengths = [0]

    def __getitem__(self, length: int) -> str:
        if length not in self._states:
            nearest = self._lengths[bisect_right(self._lengths, length) - 1]
            state = self._states[length] = self._states[nearest].copy()
            state.update(self._tokens[nearest:length].data)
            insort(self._lengths, length)
        return self._states[length].hexdigest()
