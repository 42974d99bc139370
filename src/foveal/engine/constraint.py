"""Holds an answer to its grammar and to its budget for reasoning."""

from collections import deque
from collections.abc import Collection, Sequence

import numpy as np

from foveal.errors import FovealError
from foveal.models.base import Floats
from foveal.text.reply_format import ReplyFormat


class Constraint:
    """Follows one answer. What it forces depends only on the tokens so far."""

    def __init__(self, form: ReplyFormat, stop_tokens: Collection[int]) -> None:
        self._form, self._stop_tokens = form, list(stop_tokens)
        self._matcher = form.grammar.start() if form.grammar else None
        self._forced: deque[int] = deque()
        self._is_planned = False  # Whether the grammar was asked what the next token must be.

    @property
    def has_ended(self) -> bool:
        """Whether only a stop token could follow, which then needs no pass."""
        return self._matcher is not None and self._matcher.has_ended

    def mask(self, logits: Floats, ids: Sequence[int]) -> Floats:
        """A `LogitsFunction`."""
        if self._matcher is None:
            return logits
        penalties = self._matcher.penalties()
        stop_tokens = [token for token in self._stop_tokens if token < len(penalties)]
        penalties[stop_tokens] = 0 if self._matcher.may_end else -np.inf
        if penalties.max() < 0:
            raise FovealError("the model's vocabulary has no token for what must come next")
        logits += penalties
        return logits

    def count_allowed(self, tokens: list[int]) -> int:
        return len(tokens) if self._matcher is None else self._matcher.count_allowed(tokens)

    def next_forced(self) -> int | None:
        if not self._forced and not self._is_planned and self._matcher is not None:
            self._forced += self._matcher.forced()
        self._is_planned = True
        return self._forced[0] if self._forced else None

    def add(self, token: int) -> None:
        """For any token but a stop token."""
        self._is_planned = False
        if self._forced:
            self._forced.popleft()
        if self._matcher is not None:
            self._matcher.add(token)

    def limit_reasoning(self, spent: int) -> None:
        """Call it inside reasoning, where its closing can follow."""
        if self._form.budget is not None and spent >= self._form.budget and not self._forced:
            self._forced += self._form.thought_ending
