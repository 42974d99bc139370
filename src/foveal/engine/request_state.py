"""One request's way through the engine: it waits for memory, prefills, and decodes."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from foveal.engine.drafts import Speculation
from foveal.engine.pool import CachePool
from foveal.engine.reply import Reply
from foveal.engine.request import Request, RequestHandle
from foveal.engine.sequence import SequenceState
from foveal.engine.tally import Tally
from foveal.engine.tokens import Packed, packed
from foveal.models.base import Floats, Span, Watch

_RESERVE_TOKENS = 256  # Ahead of an answer. Reserving the whole window would let few requests in.


class RequestState:
    """The engine calls `admit` until it succeeds, and then `next_span` and `advance` in turn.

    The request waits again whenever `sequence` is None.
    """

    def __init__(
        self,
        request: Request,
        handle: RequestHandle,
        replies: Iterator[tuple[Reply, Speculation | None]],
        pool: CachePool,
    ) -> None:
        self.request, self.handle, self._usage = request, handle, handle.usage
        self._replies, self._pool = replies, pool
        self.reply, self._speculation = next(replies)
        self.sequence: SequenceState | None = None
        self.is_finished = False
        self.runs_alone = False  # Whether it needs a pass to itself, as after a shared one failed.
        self.seconds_ahead = 0.0  # Of the model's time, beyond the request that has had least.
        self.seconds_per_token = 0.0  # In its last step beside other requests.
        self._reserved_tokens = 0
        self._computed = 0  # The tokens of this prompt that have passed through the model.
        self._is_prompt_counted = False
        if request.watched:
            self._usage.tally = Tally(request.prompts[0])

    @property
    def wanted_tokens(self) -> int:
        """The room that it needs in a cache. An answer's last token never goes in."""
        return len(self.reply.ids) + min(_RESERVE_TOKENS, max(self.reply.remaining - 1, 0))

    @cached_property
    def prompt(self) -> Packed:
        """While it waits, what it wants in a cache. A last token is left for decoding."""
        return packed(self.reply.ids[:-1] if self.reply.remaining else self.reply.ids)

    @property
    def is_decoding(self) -> bool:
        return self.sequence is not None and self.sequence.is_prefilled

    def admit(self) -> bool:
        """Takes a sequence from the pool, if that has the memory."""
        self._reserved_tokens = self.wanted_tokens
        client, holder = self.request.client, self.request.holder
        self.sequence = self._pool.take(client, self.prompt, self._reserved_tokens, holder)
        if self.sequence is not None:
            borrowed = self.sequence.borrowed_tokens
            self.restart()
            if self.sequence.borrowed_tokens < borrowed:  # It had to go back for a drafter.
                self._reserve_more()
        return self.sequence is not None

    def restart(self) -> None:
        """Points the sequence at the text so far, of which the last token is left for decoding."""
        assert self.sequence is not None
        ids = self.reply.ids
        prompt = ids[:-1] if self.reply.remaining else ids[:]
        branch_point = self.request.branch_point
        if self._speculation and self.sequence.cache.forgets:
            # The drafter wants to see the last tokens pass, and this cache could not go back.
            # After a short question, those begin before the branch point.
            lead = self._speculation.lead
            prompt = prompt[: max(len(prompt) - lead, 0)]
            branch_point = branch_point and max(branch_point - lead, 0)
        self.sequence.saves = self.request.is_stored
        self.sequence.set_prompt(prompt, branch_point, self.request.boundaries)
        self._report_progress()

    def release(self) -> None:
        vars(self).pop("prompt", None)
        if self.sequence is not None:
            self._count_prompt()
            sequence, self.sequence = self.sequence, None
            self._pool.give_back(sequence)

    def next_span(self, chunk_tokens: int, answers: int) -> Span | None:
        """None if the request has no more to do with this prompt. `answers` share the pass."""
        sequence, reply, speculation = self.sequence, self.reply, self._speculation
        assert sequence is not None
        if not sequence.is_prefilled:
            sequence.catch_up()
            if not sequence.is_prefilled:
                return sequence.prefill_span(chunk_tokens)
            self._report_progress()
        if not reply.remaining:
            self._next_reply()
            return None
        watch = Watch(self.request.watched) if self.request.watched else None
        if speculation is None:
            return sequence.decode_span(reply.ids[len(sequence.ids) :], 1, watch=watch)
        length = len(reply.ids)  # With any forced tokens, which the cache still lacks.
        room = min(self._reserved_tokens - length, sequence.max_draft_tokens(length))
        start, tokens = speculation.propose(reply.ids, room, answers, reply.count_allowed)
        if start < len(sequence.ids):  # A drafter wants to see the prompt's last tokens.
            sequence.truncate(start)
        observer = speculation if speculation.layers else None
        return sequence.decode_span(tokens, len(speculation.draft) + 1, observer, watch)

    def advance(self, span: Span, logits: Floats, is_clocked: bool) -> None:
        """Takes the result of its span: `span.num_logits` rows.

        is_clocked: whether the pass's time may decide how long later drafts are
        """
        sequence, reply = self.sequence, self.reply
        assert sequence is not None
        sequence.commit(span)
        if not self._is_prompt_counted:
            self._computed += len(span.tokens) - span.num_logits
            if span.num_logits:
                self._count_prompt()
            else:
                self._report_progress()
        if not span.num_logits:
            return
        choose = self._chooser(span)
        if (speculation := self._speculation) is None:
            has_ended = self._add_tokens([choose(logits[0])])
        else:
            self._usage.drafted_tokens += len(speculation.draft)
            has_ended = self._add_tokens(speculation.verify(logits, choose))
            if len(sequence.ids) >= len(reply.ids):  # Some drafted tokens were not used.
                sequence.truncate(len(reply.ids) - 1)
            if is_clocked:
                speculation.clock()
        if not has_ended:  # Forced tokens need no logits, and join the next pass.
            length = len(reply.ids)
            has_ended = self._add_tokens(reply.forced(), are_drafted=False)
            if speculation is not None:
                speculation.skip(reply.ids[length:])
        if has_ended:
            self._next_reply()
        elif len(reply.ids) > self._reserved_tokens:
            self._reserve_more()

    def _chooser(self, span: Span) -> Callable[[Floats], int]:
        """Chooses a token from each of the span's rows in turn, and tallies where it looked."""
        reply, tally = self.reply, self._usage.tally
        if tally is None or span.watch is None or span.watch.found is None:
            return reply.choose
        rows = iter(span.watch.found)

        def choose(logits: Floats) -> int:
            token, found = reply.choose(logits), next(rows)
            if not reply.was_forced:  # Most of those have no row, so drafts would decide.
                tally.add(token, found)
            return token

        return choose

    def _add_tokens(self, tokens: Iterable[int], are_drafted: bool = True) -> bool:
        """Adds one pass's tokens, as far as the reply goes. Returns whether it has ended."""
        reply, usage = self.reply, self._usage
        for i, token in enumerate(tokens):
            usage.last_token_time = time.perf_counter()
            usage.first_token_time = usage.first_token_time or usage.last_token_time
            usage.completion_tokens += 1
            usage.accepted_tokens += are_drafted and i > 0  # The one before was drafted.
            usage.reasoning_tokens += reply.is_reasoning
            for delta in reply.add(token):
                self.handle.on_delta(delta)
                if delta.finish_reason:
                    return True
        return False

    def _reserve_more(self) -> None:
        assert self.sequence is not None
        self._reserved_tokens = self.wanted_tokens
        if not self._pool.grow(self.sequence, self._reserved_tokens):
            self.release()  # Waiting for memory with a cache in hand could deadlock.

    def _next_reply(self) -> None:
        self.release()
        following = next(self._replies, None)
        if following is None:
            self.is_finished = True
            return
        self.reply, self._speculation = following
        is_same_prompt = self.reply.number % self.request.choices > 0
        self._computed, self._is_prompt_counted = 0, is_same_prompt

    def _report_progress(self) -> None:
        assert self.sequence is not None
        if not self._is_prompt_counted:
            self.handle.on_progress(len(self.sequence.ids), len(self.sequence.prompt))

    def _count_prompt(self) -> None:
        """Adds a prompt to the usage, once it is in the cache."""
        if not self._is_prompt_counted and self.is_decoding:
            self._is_prompt_counted = True
            self._usage.prompt_tokens += len(self.reply.ids)
            prefilled = len(self.reply.ids) - (1 if self.reply.remaining else 0)
            self._usage.cached_tokens += max(prefilled - self._computed, 0)
