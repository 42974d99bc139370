"""One turn of a conversation, and how it is put together from the engine's deltas."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from foveal.documents.excerpt import Excerpt
from foveal.engine.request import Delta, FinishReason, Usage
from foveal.host.stats import AttentionStats
from foveal.loading.opened import ChatPrompt
from foveal.session.citations import Citation, Placement, cite_notes
from foveal.session.coverage import Coverage, Dropped
from foveal.session.question import Question
from foveal.session.schema import Schema, parse
from foveal.text.messages import Chat


@dataclass(frozen=True)
class Sample:
    """One of the answers among which `best_of` chose."""

    text: str
    chance: float  # That it had of being chosen. A copy of an earlier one has none.


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    finish_reason: FinishReason | Literal["interrupted"]  # Only "stop" is a whole answer.
    prompt_tokens: int
    cached_tokens: int  # Of the prompt's, those that did not pass through the model again.
    new_tokens: int
    prefill_seconds: float  # Until the first new token.
    decode_seconds: float  # For the new tokens after the first.
    exact_fraction: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # Of the drafted ones; each saved a pass.
    reasoning: str = ""  # What the model thought before it wrote `text`.
    reasoning_tokens: int = 0  # Of the new ones.
    schema: "Schema | None" = None  # That it was asked under.
    sources: tuple[Citation, ...] = ()  # Best first.
    read: Coverage | None = None  # None without documents.
    dropped: Dropped | None = None  # None if this turn pushed nothing out of the window.
    excerpts: tuple[Excerpt, ...] = field(default=(), repr=False)  # As in `Prompt`.
    parts: tuple["Answer", ...] = field(default=(), repr=False)
    samples: tuple[Sample, ...] = field(default=(), repr=False)

    @property
    def parsed(self) -> Any:
        """Under a schema, a whole answer's JSON value or its pydantic model. Otherwise None."""
        is_whole = self.finish_reason == "stop"
        return parse(self.schema, self.text) if is_whole and self.schema is not None else None


@dataclass(frozen=True)
class Prompt:
    """All that the model is shown for one answer."""

    question: Question
    chat: Chat
    encoded: ChatPrompt
    excerpts: tuple[Excerpt, ...] = ()  # Those whose text it holds, in order; a whole file is one.
    read: Coverage | None = None
    dropped: Dropped | None = None
    parts: tuple[Answer, ...] = ()  # The notes on each part, from which it was made.
    opening: tuple[str, ...] = ()  # The sections with which later prompts are likely to begin too.

    @cached_property
    def placement(self) -> Placement | None:
        located = self.encoded.located
        return Placement(self.excerpts, located) if self.excerpts and located else None


class Transcript:
    """Collects the deltas of a prompt's request, from just before that starts."""

    def __init__(self, prompt: Prompt, stats: AttentionStats) -> None:
        self.usage = Usage()  # For the engine to fill.
        self._prompt, self._deltas = prompt, list[Delta]()
        self._stats, self._stats_before = stats, replace(stats)
        self._start = time.perf_counter()

    def add(self, delta: Delta) -> None:
        self._deltas.append(delta)

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self._deltas)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._deltas[-1].finish_reason if self._deltas else None

    def answer(self) -> Answer:
        """The answer as far as it has come."""
        prompt, usage, deltas = self._prompt, self.usage, self._deltas
        exact = self._stats.exact - self._stats_before.exact
        visible = self._stats.visible - self._stats_before.visible
        text = self.text
        return Answer(
            question=prompt.question.text,
            text=text,
            finish_reason=self.finish_reason or "interrupted",
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            new_tokens=usage.completion_tokens,
            prefill_seconds=usage.first_token_time - self._start,
            decode_seconds=usage.last_token_time - usage.first_token_time,
            exact_fraction=exact / visible if visible else 1.0,
            drafted_tokens=usage.drafted_tokens,
            accepted_tokens=usage.accepted_tokens,
            reasoning="".join(delta.reasoning for delta in deltas),
            reasoning_tokens=usage.reasoning_tokens,
            schema=prompt.question.schema,
            sources=self._sources(text),
            read=prompt.read,
            dropped=prompt.dropped,
            excerpts=prompt.excerpts,
            parts=prompt.parts,
        )

    def _sources(self, text: str) -> tuple[Citation, ...]:
        prompt, tally = self._prompt, self.usage.tally
        if not text.strip():
            return ()
        if prompt.placement is None:
            return cite_notes([source for note in prompt.parts for source in note.sources], text)
        votes = tally.votes() if tally else None
        return prompt.placement.cite(votes, f"{prompt.question.text} {text}")
