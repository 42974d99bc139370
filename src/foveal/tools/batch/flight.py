"""The jobs that the engine is answering together."""

from collections.abc import Iterator
from itertools import pairwise

from foveal.engine.engine import Engine
from foveal.engine.request import Request, RequestHandle
from foveal.engine.tokens import Packed, common_packed_prefix, packed, shareable
from foveal.session.answer import Answer, Prompt, Transcript

# The tokens in memory, for all prompts: so many, or so many beyond the longest.
_TOKENS, _TOKENS_BEYOND_LONGEST = 16384, 4096

Ended = Iterator[tuple[str, Answer | Exception]]


class Flight:
    def __init__(self, engine: Engine, most_jobs: int) -> None:
        self._engine, self._most_jobs = engine, most_jobs
        self._prompts: dict[str, Packed] = {}  # Of the jobs under way, by key.
        self._ended: list[tuple[str, Answer | Exception]] = []

    def add(self, key: str, prompt: Prompt, request: Request) -> Ended:
        """Starts a job once there is room, and yields those that end meanwhile."""
        ids = packed(request.prompts[0])
        while not self._has_room(ids):
            yield from self._step()
        self._engine.pool.clear(but_for=ids)  # Each has the pages of its longest prompt ever.
        transcript = Transcript(prompt, self._engine.model.stats)

        def end(error: Exception | None) -> None:
            del self._prompts[key]
            self._ended.append((key, error or transcript.answer()))

        self._prompts[key] = ids
        try:
            self._engine.submit(request, RequestHandle(transcript.add, end, usage=transcript.usage))
        except Exception as error:
            end(error)

    def land(self) -> Ended:
        """Yields the remaining jobs."""
        while self._prompts or self._ended:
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
        while not self._ended:
            self._engine.step()
        ended, self._ended = self._ended, []
        yield from ended
