"""The thread that runs the model, and shares its time evenly between requests."""

import copy
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from foveal.engine.runtime import Runtime
from foveal.engine.serving.completion import Completion, Work
from foveal.engine.serving.pool import Pool
from foveal.engine.writing import stop_tokens

_PATIENCE = 1.0  # Seconds for which later requests may take memory that an earlier one lacks.


@dataclass(eq=False)
class Ticket:
    completion: Completion
    on_end: Callable[[Exception | None], None]
    cancelled: bool = False  # Any thread may set it.


@dataclass(eq=False)
class _Task:
    ticket: Ticket
    work: Work
    seconds: float = 0.0  # Of the model's time.
    waiting_since: float | None = None


class Scheduler:
    """Whoever has had the least time goes next, for one chunk of a prompt or one new token.

    So a short answer gets as much time as a long prompt beside it, and not one token to its chunk.
    """

    def __init__(self, runtime: Runtime, memory: int) -> None:
        self._arrivals: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._running: list[_Task] = []
        self._waiting: list[_Task] = []  # For memory, in order of arrival.
        self._changed = False  # Whether any that wait may now fit.
        ready: Future[Pool] = Future()
        # The model also loads there: OpenMP stops spinning once two threads have had teams.
        self._thread = threading.Thread(
            target=self._serve, args=(runtime, memory, ready), name="foveal-model", daemon=True
        )
        self._thread.start()
        self.pool = ready.result()

    @property
    def running(self) -> int:
        return len(self._running)

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, ticket: Ticket) -> None:
        self._arrivals.put(ticket)

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _serve(self, runtime: Runtime, memory: int, ready: "Future[Pool]") -> None:
        try:
            pool = Pool(runtime, memory)
            # A tokenizer is not safe to share between threads.
            vocabulary = copy.deepcopy(runtime.tokenizer), stop_tokens(runtime.model)
        except Exception as error:
            ready.set_exception(error)
            return
        ready.set_result(pool)
        while True:
            while not (self._running or self._waiting) or not self._arrivals.empty():
                if (ticket := self._arrivals.get()) is None:
                    return
                self._waiting.append(_Task(ticket, ticket.completion.run(pool, vocabulary)))
                self._changed = True
            self._turn()

    def _turn(self) -> None:
        for task in [task for task in (*self._running, *self._waiting) if task.ticket.cancelled]:
            self._end(task, None)
        if self._changed or not self._running:
            self._admit()
        if self._running:
            self._advance(min(self._running, key=lambda task: task.seconds))

    def _admit(self) -> None:
        self._changed, now = False, time.monotonic()
        for task in list(self._waiting):
            task.seconds = min((other.seconds for other in self._running), default=0.0)
            self._advance(task)
            if task.waiting_since is not None and now - task.waiting_since > _PATIENCE:
                break

    def _advance(self, task: _Task) -> None:
        start = time.monotonic()
        try:
            waits = next(task.work)
        except StopIteration:
            self._end(task, None)
        except Exception as error:  # One request's failure is not the others'.
            self._end(task, error)
        else:
            task.seconds += time.monotonic() - start
            task.waiting_since = (task.waiting_since or start) if waits else None
            if waits and task in self._running:
                self._running.remove(task)
                self._waiting.insert(0, task)
                self._changed = True
            elif not waits and task in self._waiting:
                self._waiting.remove(task)
                self._running.append(task)

    def _end(self, task: _Task, error: Exception | None) -> None:
        task.work.close()
        task.waiting_since, self._changed = None, True
        (self._running if task in self._running else self._waiting).remove(task)
        task.ticket.on_end(error)
