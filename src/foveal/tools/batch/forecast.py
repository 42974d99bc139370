"""The time left in a batch, from the work that its jobs still need and what such work has cost."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from foveal.tools.batch.costs import Costs, Load

_USUAL_ANSWER_TOKENS = 60  # Counts as one answer, among those that have ended.
_USUAL_CHUNK_TOKENS = 256  # Chunks are shorter beside answers, and longer alone.
_DECODING_SHARE = 0.4  # Of the other requests under way, those that decode when one does.


def company_among(requests: int) -> float:
    """How many decode together by chance, of so many that are under way."""
    return 1 + _DECODING_SHARE * (requests - 1)


@dataclass
class Work:
    """One request. A job that reads every part makes several."""

    read: int  # How many tokens of its prompt are cached.
    prompt: int
    limit: int | None  # Of its answer's tokens.
    company: float = 1  # How many requests are likely to decode together, this one included.
    written: int = 0


class Forecast:
    """Jobs go by their keys. Those that were not sized count as the mean of those that were."""

    def __init__(self, keys: Iterable[str], costs: Costs) -> None:
        self.unsized = set(keys)
        self._sized: list[Sequence[Work]] = []
        self._waiting: dict[str, deque[Work]] = {}
        self._running: dict[str, Work] = {}
        self._admitted: set[str] = set()
        self._costs, self._read, self._read_depth = costs, 0, 0.0
        self._written, self._stops = _USUAL_ANSWER_TOKENS, 1
        self._setups: list[float] = []

    def expect(self, key: str, works: Sequence[Work]) -> None:
        self._sized.append(works)
        if key in self.unsized:
            self.unsized.remove(key)
            self._waiting[key] = deque(works)

    def begin(self, key: str, work: Work, setup_seconds: float) -> None:
        """A request is submitted, after so long was spent on its documents and its prompt.

        Its `read` is what it shares with those under way, which read that for it.
        """
        self.unsized.discard(key)
        expected = works.popleft() if (works := self._waiting.get(key)) else work
        self._running[key] = replace(
            work, read=max(work.read, expected.read), company=expected.company
        )
        self._setups.append(setup_seconds)

    def report(self, key: str, read: int) -> None:
        """A request's first report tells what was cached, and later ones what it has read."""
        work = self._running[key]
        if key in self._admitted and read > work.read:
            self._read += read - work.read
            self._read_depth += (read**2 - work.read**2) / 2
        self._admitted.add(key)
        work.read = read

    def record(self, seconds: float, written: Mapping[str, int]) -> None:
        """Ends a step of the engine, after which these requests have so many new tokens."""
        tokens = depth = 0
        for key, total in written.items():
            work = self._running[key]
            new, work.written = total - work.written, total
            tokens, depth = tokens + new, depth + new * (work.prompt + total)
        passes = int(tokens + self._read > 0)
        self._costs.record(Load(self._read, self._read_depth, passes, tokens, depth), seconds)
        self._read, self._read_depth, self._written = 0, 0.0, self._written + tokens

    def end(self, key: str, has_stopped: bool) -> None:
        """`has_stopped` is whether the model ended the request's answer, and no limit did."""
        del self._running[key]
        self._admitted.discard(key)
        self._stops += has_stopped

    def finish(self, key: str) -> None:
        """A job has its outcome."""
        self.unsized.discard(key)
        self._waiting.pop(key, None)

    def seconds_left(self) -> float | None:
        """None while there is nothing to go by. It takes time in proportion to the jobs."""
        if self.unsized and not self._sized:
            return None
        waiting = [work for works in self._waiting.values() for work in works]
        sampled = [work for works in self._sized for work in works] if self.unsized else []
        share = len(self.unsized) / max(len(self._sized), 1)
        # A request may begin before it is sized, and a long one has short ones beside it.
        writers = sum(work.written > 0 for work in self._running.values())
        least = max(company_among(len(self._running)), writers)
        running = [replace(x, company=max(x.company, least)) for x in self._running.values()]
        known = [*running, *waiting]
        most = len(known) + len(self.unsized)  # Near the end, few are left for company.
        loads = zip(self._load(known, most), self._load(sampled, most), strict=True)
        seconds = self._costs.seconds(Load(*(own + share * other for own, other in loads)))
        setup = statistics.median(self._setups or [0])  # Indexing a folder is not the rule.
        return seconds and seconds + setup * (len(waiting) + share * len(sampled))

    def _load(self, works: Sequence[Work], most_company: int) -> Load:
        loads = []
        for work in works:
            read, written = max(work.prompt - 1 - work.read, 0), self._tokens_to_come(work)
            read_depth = read * (work.read + work.prompt) / 2
            written_depth = written * (work.prompt + work.written + written / 2)
            passes = read / _USUAL_CHUNK_TOKENS + written / min(work.company, most_company)
            loads.append(Load(read, read_depth, passes, written, written_depth))
        total = Load(*map(sum, zip(*loads, strict=True)))
        longest = max((load.written for load in loads), default=0)  # It outlasts its company.
        return total._replace(passes=total.passes + longest / 2)

    def _tokens_to_come(self, work: Work) -> float:
        """As if each token had the same chance of being the last, which answers that are cut or
        still under way also tell something about."""
        mean = self._written / self._stops
        return (
            mean if work.limit is None else -mean * math.expm1((work.written - work.limit) / mean)
        )
