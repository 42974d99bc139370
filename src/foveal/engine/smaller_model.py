"""Drafts from a smaller model of the same vocabulary, where the text itself has no good guess."""

import time
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from foveal.engine.drafts import MAX_DRAFT_TOKENS, Effort, Guess
from foveal.engine.lookup import Lookup
from foveal.engine.odds import Odds
from foveal.engine.tokens import common_prefix
from foveal.models.base import Floats, Model, Span

# It sees only the text's two ends, since reading a long prompt would cost more than drafts save.
_FIRST_TOKENS, _LAST_TOKENS = 32, 224
WINDOW = 1024  # That it needs.
_MOST_TOKENS = WINDOW - MAX_DRAFT_TOKENS
_PRIORS = (0.25, 0.45, 0.65, 0.8, 0.93)  # For each fifth of the model's own probability.
_TRUSTED_LOOKUP = 0.7


class SmallerModel:
    """`vocab_size` is the smaller of the two models', which may be padded differently."""

    layers: Sequence[int] = ()
    lead = 0

    def __init__(self, model: Model, vocab_size: int, prompt: Sequence[int]) -> None:
        self._model, self._vocab_size, self._lookup = model, vocab_size, Lookup(prompt)
        self._text, self._is_answering = self._ends_of(prompt), False
        self._cache, self._cached = model.new_cache(), list[int]()
        self._odds, self._seconds = Odds(_PRIORS), deque([0.0], maxlen=5)
        self._unscored: deque[tuple[int, int]] = deque()  # The last guesses, each with its kind.

    def add(self, token: int, state: Floats | None = None) -> None:
        self._lookup.add(token)
        self._text.append(token if token < self._vocab_size else 0)
        self._is_answering = True
        if len(self._text) > _MOST_TOKENS:
            self._text = self._ends_of(self._text)
        if self._unscored:
            guess, kind = self._unscored.popleft()
            self._odds.record(kind, guess == token)
            if guess != token:
                self._unscored.clear()

    def guesses(self) -> Iterator[Guess | Effort]:
        self._unscored.clear()
        if next(self._lookup.guesses(), (0, 0.0))[1] >= _TRUSTED_LOOKUP:
            yield from self._lookup.guesses()
            return
        text = self._text.copy()
        while self._is_answering:  # The first token must not wait for it.
            yield Effort(sorted(self._seconds)[(len(self._seconds) - 1) // 2], self._odds.overall)
            logits = self._logits_after(text)
            token = int(logits.argmax())
            probability = np.nan_to_num(1 / np.exp(logits - logits[token]).sum())
            kind = min(int(probability * len(_PRIORS)), len(_PRIORS) - 1)
            self._unscored.append((token, kind))
            yield token, self._odds[kind]
            text.append(token)

    def _logits_after(self, text: list[int]) -> Floats:
        started, cache = time.perf_counter(), self._cache
        kept = cache.reachable(common_prefix(self._cached, text[:-1]))
        del self._cached[kept:]
        cache.truncate(kept)
        logits: Floats = self._model.forward([Span(text[kept:], cache, 1)])[0, : self._vocab_size]
        self._cached += text[kept:]
        if len(text) == len(self._text):  # No guess is in it yet, so this is where to come back to.
            cache.snapshot()
        if kept:
            self._seconds.append(time.perf_counter() - started)
        return logits

    def _ends_of(self, text: Sequence[int]) -> list[int]:
        ends = [*text[:_FIRST_TOKENS], *text[max(len(text) - _LAST_TOKENS, _FIRST_TOKENS) :]]
        return [token if token < self._vocab_size else 0 for token in ends]
