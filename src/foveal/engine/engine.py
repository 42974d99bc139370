"""The loop under every command: each step runs the model once, for several requests together."""

import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property, partial

from foveal.engine.draft_cost import DraftCost, usual_share
from foveal.engine.drafts import Speculation
from foveal.engine.pool import CachePool
from foveal.engine.reply import Reply
from foveal.engine.request import Delta, Request, RequestHandle, Usage
from foveal.engine.request_state import RequestState
from foveal.engine.sampling import GenerationSettings
from foveal.engine.scheduler import Scheduler
from foveal.engine.store.prefixes import PrefixStore
from foveal.engine.tokens import CHUNK_TOKENS
from foveal.errors import FovealError
from foveal.host.budget import BudgetError
from foveal.host.native import lib
from foveal.models.base import Model, Span
from foveal.progress import Step
from foveal.text.tokenizer import Tokenizer

_ANSWER_TOKENS_WITHOUT_WINDOW = 2**17  # So that an answer ends on a model that has no window.

Batch = list[tuple[RequestState, Span]]


class Engine:
    """Either call `stream`, from any threads, or `submit` and `step` from one.

    `cache_memory` bounds all caches together, in bytes.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        settings: GenerationSettings,
        context_length: int | None,
        store: PrefixStore | None = None,
        cache_memory: int | None = None,
        check_room: Callable[[int], None] = lambda prompt_tokens: None,
    ) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self._context_length, self._check_room = context_length, check_room
        self.pool = CachePool(model, store, cache_memory)
        self.scheduler = Scheduler(self.pool)
        self._lock, self._turnstile = threading.RLock(), threading.RLock()
        self._is_torn = False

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
        self._check_room(prompt_tokens)
        self.model.check_budget(cached + (limit if max_new_tokens else 1))
        return 0 if max_new_tokens == 0 else min(limit, self.capacity - cached)

    def stream(
        self,
        request: Request,
        usage: Usage | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Generator[Delta, None, None]:
        """Runs one request. Closing the stream cancels it.

        Streams may be read in any order and on any threads. Whoever waits for a delta steps the
        engine for all of them.
        """
        return self.stream_together([request], [usage or Usage()], on_progress)

    def stream_together(
        self,
        requests: Sequence[Request],
        usages: Sequence[Usage],
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Generator[Delta, None, None]:
        """`stream` for requests that start at once, and so share their passes.

        Each adds its place in the list to its deltas' `choice`. The progress is the first one's.
        """
        events: deque[Delta | tuple[int, int] | Exception | None] = deque()  # None is the end.

        def add_delta(place: int, delta: Delta) -> None:
            delta.choice += place
            events.append(delta)

        handles = [
            RequestHandle(partial(add_delta, place), events.append, usage=usage)
            for place, usage in enumerate(usages)
        ]
        handles[0].on_progress = lambda *counts: events.append(counts)

        def start() -> None:
            try:
                for request, handle in zip(requests, handles, strict=True):
                    self.submit(request, handle)
            except Exception as error:
                events.append(error)
            self._refresh()  # So that what is cached is reported before the first chunk is read.

        def next_event() -> Delta | tuple[int, int] | None:
            while not events:
                self._exclusively(lambda: None if events else self.step())
            if isinstance(event := events.popleft(), Exception):
                raise event
            return event

        try:
            with Step("Reading", unit="tokens", deepens=True) as reading:
                self._exclusively(start)
                for _ in requests:
                    while (event := next_event()) is not None:
                        if isinstance(event, Delta):
                            reading.end()
                            yield event
                            continue
                        if not reading.is_over:
                            reading.update(*event)
                        on_progress(*event)
        finally:
            for handle in handles:  # Takes no lock, since the garbage collector may be here.
                handle.is_cancelled = True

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
        self._refresh()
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

    def _exclusively(self, work: Callable[[], None]) -> None:
        """Gives a stream the engine. Ctrl-C can have stopped the last one's work at any line."""
        with self._turnstile, self._lock:  # Or one thread could take the lock again and again.
            pass
        with self._lock:
            if self._is_torn:
                self.end_all(FovealError("another answer of the same model was interrupted"))
            self._is_torn = True
            work()
            self._is_torn = False

    def _refresh(self) -> None:
        for state in self.scheduler.requests:
            if state.handle.is_cancelled:
                self.end(state)
        self.scheduler.admit(self._admit)

    def _replies(self, request: Request) -> Iterator[tuple[Reply, Speculation | None]]:
        stop_tokens = frozenset(self.settings.stop_tokens)
        share = usual_share(self.model.traits.is_mixture)
        for number in range(len(request.prompts) * request.choices):
            prompt = request.prompts[number // request.choices]
            limit = min(self.answer_limit(len(prompt), request.max_new_tokens), request.token_cap)
            reply = Reply(request, number, limit, self.tokenizer, stop_tokens)
            proposer = request.proposer(prompt) if request.proposer else None
            yield reply, Speculation(proposer, DraftCost(share)) if proposer else None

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
        answers = max(sum(state.is_decoding for state in states), 1)
        for state in states:
            try:
                if (span := state.next_span(chunk_tokens, answers)) is not None:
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
        is_clocked = len(batch) == 1 and self.model.traits.is_chunk_invariant
        for state, span in batch:
            try:
                state.advance(span, logits[row : row + span.num_logits], is_clocked)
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
