"""The jobs that the engine is answering together."""

import time
from collections.abc import Callable, Iterator
from itertools import pairwise

from foveal.engine.engine import Engine
from foveal.engine.request import Request, RequestHandle
from foveal.engine.tokens import Packed, common_packed_prefix, packed, shareable
from foveal.session.answer import Answer, Prompt, Transcript
from foveal.tools.batch.forecast import Forecast, Work

# The tokens in memory, for all prompts: so many, or so many beyond the longest.
_TOKENS, _TOKENS_BEYOND_LONGEST = 16384, 4096

Ended = Iterator[tuple[str, Answer | Exception]]


def most_together(tokens: int) -> int:
    """How many prompts of this length are under way at once, if they share nothing."""
    return max(_TOKENS // tokens, 1)


class Flight:
    """Tells `forecast` of its work, and calls `after_step` after each of the engine's steps."""

    def __init__(
        self, engine: Engine, most_jobs: int, forecast: Forecast, after_step: Callable[[], None]
    ) -> None:
        self._engine, self._most_jobs = engine, most_jobs
        self._forecast, self._after_step = forecast, after_step
        self._prompts: dict[str, Packed] = {}  # Of the jobs under way, by key.
        self._transcripts: dict[str, Transcript] = {}
        self._endings: list[tuple[str, Exception | None]] = []
        self._idle_since = time.perf_counter()

    def add(self, key: str, prompt: Prompt, request: Request) -> Ended:
        """Starts a job once there is room, and yields those that end meanwhile."""
        ids, setup = packed(request.prompts[0]), time.perf_counter() - self._idle_since
        while not self._has_room(ids):
            yield from self._step()
        self._engine.pool.clear(but_for=ids)  # Each has the pages of its longest prompt ever.
        transcript = Transcript(prompt, self._engine.model.stats)
        shared = max((common_packed_prefix(ids, x) for x in self._prompts.values()), default=0)
        self._forecast.begin(key, Work(shared, len(ids), request.max_new_tokens), setup)
        self._prompts[key], self._transcripts[key] = ids, transcript
        handle = RequestHandle(
            transcript.add,
            lambda error: self._endings.append((key, error)),
            lambda read, _: self._forecast.report(key, read),
            transcript.usage,
        )
        try:
            self._engine.submit(request, handle)
        except Exception as error:
            handle.on_end(error)
        self._idle_since = time.perf_counter()

    def land(self) -> Ended:
        """Yields the remaining jobs."""
        while self._prompts:
            yield from self._step()

    def close(self) -> None:
        self._engine.end_all(RuntimeError("the batch has stopped"))

    def _has_room(self, prompt: Packed) -> bool:
        if len(self._prompts) >= self._most_jobs:
            return False
        prompts = [*self._prompts.values(), prompt]
        long_from = self._engine.model.traits.long_rope_from
        shared = (
            shareable(common_packed_prefix(a, b), len(a), long_from) for a, b in pairwise(prompts)
        )
        tokens = sum(map(len, prompts)) - sum(shared)
        return tokens <= max(_TOKENS, max(map(len, prompts)) + _TOKENS_BEYOND_LONGEST)

    def _step(self) -> Ended:
        while not self._endings:
            start = time.perf_counter()
            self._engine.step()
            written = {key: x.usage.completion_tokens for key, x in self._transcripts.items()}
            self._forecast.record(time.perf_counter() - start, written)
            self._after_step()
        endings, self._endings = self._endings, []
        for key, error in endings:
            del self._prompts[key]
            answer = self._transcripts.pop(key).answer()
            self._forecast.end(key, answer.finish_reason == "stop")
            yield key, error or answer
        self._idle_since = time.perf_counter()
