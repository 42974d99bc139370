"""The loop under every command: each step runs the model once, for several requests together."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import cached_property

from foveal.engine.drafts import Speculation, draft_cost
from foveal.engine.pool import CachePool
from foveal.engine.reply import Reply
from foveal.engine.request import Delta, Request, RequestHandle, Usage
from foveal.engine.request_state import RequestState
from foveal.engine.sampling import GenerationSettings
from foveal.engine.scheduler import Scheduler
from foveal.engine.store.prefixes import PrefixStore
from foveal.engine.tokens import CHUNK_TOKENS
from foveal.host.budget import BudgetError
from foveal.host.native import lib
from foveal.models.base import Model, Span
from foveal.progress import Step
from foveal.text.tokenizer import Tokenizer

_ANSWER_TOKENS_WITHOUT_WINDOW = 2**17  # So that an answer ends on a model that has no window.

Batch = list[tuple[RequestState, Span]]


class Engine:
    """Use it from one thread at a time. `cache_memory` bounds all caches together, in bytes."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        settings: GenerationSettings,
        context_length: int | None,
        store: PrefixStore | None = None,
        cache_memory: int | None = None,
    ) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self._context_length = context_length
        self.pool = CachePool(model, store, cache_memory)
        self.scheduler = Scheduler(self.pool)

    @cached_property
    def capacity(self) -> int:
        """The most tokens in one cache, within the window, the pool and the memory budget."""
        lengths = range(1, (self._context_length or 1 << 31) + 1)
        return bisect_left(lengths, True, key=lambda tokens: not self._fits(tokens))

    def answer_limit(self, prompt_tokens: int, max_new_tokens: int | None) -> int:
        """The most tokens that an answer may have, after a prompt that fits the window.

        Refuses a `max_new_tokens` that the memory budget cannot hold. Without one, the answer has
        whatever room is left, and only the prompt must fit.
        """
        cached = prompt_tokens - 1  # An answer's last token never goes into the cache.
        room = self._context_length - cached if self._context_length else None
        limit = min(filter(None, [max_new_tokens, room]), default=_ANSWER_TOKENS_WITHOUT_WINDOW)
        self.model.check_budget(cached + (limit if max_new_tokens else 1))
        return 0 if max_new_tokens == 0 else min(limit, self.capacity - cached)

    def stream(
        self,
        request: Request,
        usage: Usage | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Generator[Delta, None, None]:
        """Runs one request, with the engine to itself. Closing the stream cancels the request."""
        # Ctrl-C can stop an earlier stream at any line, even in its `finally`.
        self.end_all(RuntimeError("a later stream has taken the engine"))
        deltas: deque[Delta] = deque()
        ends: list[Exception | None] = []
        reading = Step("Reading", unit="tokens", deepens=True)

        def report(done: int, total: int) -> None:
            reading.update(done, total)
            on_progress(done, total)

        handle = RequestHandle(deltas.append, ends.append, report, usage or Usage())
        state = self.submit(request, handle)
        try:
            with reading:
                while not ends and not deltas:
                    self.step()
            while deltas or not ends:
                if deltas:
                    yield deltas.popleft()
                else:
                    self.step()
        finally:
            self.end(state)
        if ends[0] is not None:
            raise ends[0]

    def submit(self, request: Request, handle: RequestHandle) -> RequestState:
        state = RequestState(request, handle, self._replies(request), self.pool)
        # Such a model runs its spans one by one anyway, and so a failure shows whose it is.
        state.runs_alone = not self.model.traits.is_chunk_invariant
        self.scheduler.add(state)
        return state

    def step(self) -> None:
        """Gives each decoding request its next tokens, and prefills at most one chunk.

        A request's failure ends that request alone, and goes to its handle.
        """
        scheduler = self.scheduler
        for state in scheduler.requests:
            if state.handle.is_cancelled:
                self.end(state)
        scheduler.admit(self._admit)
        started, batch = time.perf_counter(), self._next_batch()
        together: Batch = []
        for state, span in batch:
            if state.runs_alone:
                self._run([(state, span)])
            else:
                together.append((state, span))
        if together:
            self._run(together)
        if batch:
            scheduler.charge(batch, time.perf_counter() - started)

    def end(self, state: RequestState, error: Exception | None = None) -> None:
        """Takes a request out, whether or not it is finished. Its cache stays for reuse."""
        if state in self.scheduler.requests:
            self.scheduler.remove(state)
            state.release()
            state.handle.on_end(error)

    def end_all(self, error: Exception) -> None:
        """Ends every request, and takes back any cache that an interrupted call has left lent."""
        for state in self.scheduler.requests:
            self.end(state, error)
        self.pool.reclaim()

    def _replies(self, request: Request) -> Iterator[tuple[Reply, Speculation | None]]:
        stop_tokens = frozenset(self.settings.stop_tokens)
        cost = draft_cost(self.model.traits.is_mixture)
        for number in range(len(request.prompts) * request.choices):
            prompt = request.prompts[number // request.choices]
            limit = min(self.answer_limit(len(prompt), request.max_new_tokens), request.token_cap)
            reply = Reply(request, number, limit, self.tokenizer, stop_tokens)
            yield reply, Speculation(request.proposer(prompt), cost) if request.proposer else None

    def _admit(self, state: RequestState) -> bool:
        try:
            return state.admit()
        except Exception as error:
            self.end(state, error)
            return False

    def _next_batch(self) -> Batch:
        states, batch = self.scheduler.next_batch(), []
        # A chunk is sized by time only if others wait for it, and its size cannot change a result.
        is_timed = len(states) > 1 and self.model.traits.is_chunk_invariant
        chunk_tokens = self.scheduler.chunk_tokens(states[-1]) if is_timed else CHUNK_TOKENS
        for state in states:
            try:
                if (span := state.next_span(chunk_tokens)) is not None:
                    batch.append((state, span))
                else:
                    self._requeue(state)
            except Exception as error:
                self.end(state, error)
        return batch

    def _run(self, batch: Batch) -> None:
        try:
            logits = self.model.forward([span for _, span in batch])
        except Exception as error:
            for state, _ in batch:
                self._recover(state, error, shared=len(batch) > 1)
            return
        row = 0
        for state, span in batch:
            try:
                state.advance(span, logits[row : row + span.num_logits])
                if state.sequence is None:
                    self._requeue(state)
            except Exception as error:
                self.end(state, error)
            row += span.num_logits

    def _requeue(self, state: RequestState) -> None:
        """For a request that has given its sequence back."""
        if state.is_finished:
            self.end(state)
        else:
            self.scheduler.put_back(state)

    def _recover(self, state: RequestState, error: Exception, shared: bool) -> None:
        """After a failed pass, lets a request try again if another or a stored file is at fault."""
        assert state.sequence is not None
        try:
            if shared or (isinstance(error, lib.RowsError) and state.sequence.discard_damaged()):
                state.runs_alone |= shared
                state.restart()
                return
        except Exception as second:
            error = second
        self.end(state, error)

    def _fits(self, tokens: int) -> bool:
        try:
            self.model.check_budget(tokens)
        except BudgetError:
            return False
        return self.pool.bytes_for(tokens) <= self.pool.limit
