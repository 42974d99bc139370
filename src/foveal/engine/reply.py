"""Turns an answer's tokens into deltas as they come, and decides where the answer ends."""

from collections.abc import Collection, Iterator, Sequence

from foveal.engine.constraint import Constraint
from foveal.engine.repetition import LoopDetector
from foveal.engine.request import Delta, FinishReason, Request, Scored
from foveal.engine.sampling import Sampler, log_probabilities
from foveal.models.base import Floats
from foveal.text.detokenizer import Detokenizer
from foveal.text.output import Piece, Thought
from foveal.text.reader import ReplyReader
from foveal.text.stops import StopFilter
from foveal.text.tokenizer import Tokenizer

_MAX_FORCED_TOKENS = 32  # In one pass, which other requests may be waiting for.


class Reply:
    """One choice of one prompt. Call `add` with each token that `choose` or `forced` gives."""

    def __init__(
        self,
        request: Request,
        number: int,
        max_new_tokens: int,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int],
    ) -> None:
        """`number` counts through the choices of all prompts."""
        prompt: Sequence[int] = request.prompts[number // request.choices]
        self.number, self.ids = number, list(prompt)  # `ids` gains each new token.
        self.remaining = max_new_tokens
        self.was_forced = False  # Whether the last token of `choose` was no matter of choice.
        self._reported = len(prompt)  # How many of `ids` the caller knows.
        self._stop_tokens, self._logprobs = stop_tokens, request.logprobs
        self._detokenizer = Detokenizer(tokenizer, prompt if request.continues else ())
        form = request.reply_format
        self._reader = ReplyReader(form, self._detokenizer) if form else None
        self._constraint = Constraint(form, stop_tokens) if form else None
        mask = self._constraint.mask if form and form.grammar and self._constraint else None
        self._sampler = Sampler(request.sampling, prompt, number % request.choices, mask)
        has_schema = form is not None and form.offer.schema is not None  # No string may cut JSON.
        stops = () if has_schema else request.stop_strings
        self._stop_filter = StopFilter(stops) if stops else None
        self._loops = None
        if request.max_new_tokens is None:  # Whoever sets a limit gets all of it, loops included.
            self._loops = LoopDetector(prompt, lambda token: tokenizer.decode([token]))
        self._decoded = self._sent = 0  # Characters; the stop filter holds those between.
        self._scored: list[Scored] = []  # Of the tokens whose text has not begun to go out.
        self._reasoning_tokens = 0

    @property
    def is_reasoning(self) -> bool:
        """Whether the next token is part of the reasoning."""
        return self._reader is not None and self._reader.part == "reasoning"

    def choose(self, logits: Floats) -> int:
        token = self._take_forced()
        self.was_forced = token is not None
        if token is None:
            token = self._sampler.choose(logits)
        if self._logprobs is not None and token not in self._stop_tokens and self._is_in_text:
            scores = log_probabilities(logits, token, self._logprobs)
            self._scored.append(Scored(self._decoded, scores))
        return token

    def forced(self) -> Iterator[int]:
        """The next tokens, while they are no matter of choice and their logits are not wanted."""
        for _ in range(_MAX_FORCED_TOKENS if self._constraint and self._logprobs is None else 0):
            if (token := self._take_forced()) is None:
                return
            yield token

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next, in a row."""
        return self._constraint.count_allowed(tokens) if self._constraint else len(tokens)

    def add(self, token: int) -> list[Delta]:
        """Empty while there is nothing new to send."""
        self.ids.append(token)
        self.remaining -= 1
        self._reasoning_tokens += self.is_reasoning
        is_stop_token = token in self._stop_tokens
        if self._constraint is not None and not is_stop_token:
            self._constraint.add(token)
        reason = self._finish_reason(token)
        pieces = self._read(None if is_stop_token else token, is_last=reason is not None)
        if reason == "stop" and self._reader is not None and self._reader.has_calls:
            reason = "tool_calls"
        deltas = self._deltas(pieces, reason)
        if deltas:
            deltas[0].tokens, self._reported = self.ids[self._reported :], len(self.ids)
        return deltas

    @property
    def _is_in_text(self) -> bool:
        return self._reader is None or self._reader.part == "text"

    def _take_forced(self) -> int | None:
        if self._constraint is None or self._reader is None:
            return None
        if self.is_reasoning and self._reader.is_settled:
            self._constraint.limit_reasoning(self._reasoning_tokens)
        if (token := self._constraint.next_forced()) is not None:
            self._sampler.skip(token)
        return token

    def _finish_reason(self, token: int) -> FinishReason | None:
        if token in self._stop_tokens or (self._constraint and self._constraint.has_ended):
            return "stop"
        if self._loops is not None and self._loops.add(token):
            return "repetition"
        return None if self.remaining else "length"

    def _read(self, token: int | None, is_last: bool) -> list[Piece]:
        if self._reader is None:
            text = "" if token is None else self._detokenizer.add(token)
            return [text + self._detokenizer.end() if is_last else text]
        pieces = [] if token is None else self._reader.add(token)
        return pieces + self._reader.end() if is_last else pieces

    def _deltas(self, pieces: list[Piece], reason: FinishReason | None) -> list[Delta]:
        deltas: list[Delta] = []
        for piece in pieces:
            deltas += self._text(piece) if isinstance(piece, str) else self._text("", is_last=True)
            if self._stop_filter is not None and (stop := self._stop_filter.found):
                has_calls = self._reader is not None and self._reader.has_calls
                return self._ended(deltas, "tool_calls" if has_calls else "stop", stop)
            if isinstance(piece, Thought):
                deltas.append(Delta(self.number, "", reasoning=piece.text))
            elif not isinstance(piece, str):
                deltas.append(Delta(self.number, "", call=piece))
        if self._scored and not self._is_in_text:  # Those that turned out to begin a marker.
            self._scored = [scored for scored in self._scored if scored.offset < self._decoded]
        if reason is None:
            return deltas
        deltas = self._ended(deltas + self._text("", is_last=True), reason)
        deltas[-1].scored += self._scored
        return deltas

    def _text(self, text: str, is_last: bool = False) -> list[Delta]:
        self._decoded += len(text)
        if self._stop_filter is not None:
            text = self._stop_filter.add(text, is_last)
        if not text:
            return []
        self._sent += len(text)
        ready = [scored for scored in self._scored if scored.offset < self._sent]
        del self._scored[: len(ready)]
        return [Delta(self.number, text, scored=ready)]

    def _ended(
        self, deltas: list[Delta], reason: FinishReason, stop: str | None = None
    ) -> list[Delta]:
        deltas = deltas or [Delta(self.number, "")]
        deltas[-1].finish_reason, deltas[-1].stop_string = reason, stop
        return deltas
