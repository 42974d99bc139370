"""The thread that runs the model, and shares its time evenly between requests."""

import copy
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from foveal.engine.runtime import Runtime
from foveal.engine.serving.completion import Completion, Work
from foveal.engine.serving.pool import Pool
from foveal.engine.writing import stop_tokens

_PATIENCE = 1.0  # Seconds of waiting, after which later requests must leave room for one.


class StoppedError(Exception):
    """The scheduler closed before the request was done."""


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
    waiting_since: float | None = field(default_factory=time.monotonic)
    overtook: bool = False


class Scheduler:
    """Whoever has had the least time goes next, for one chunk of a prompt or one new token.

    So a short answer gets as much time as a long prompt beside it, and not one token to its chunk.
    """

    def __init__(self, runtime: Runtime, memory: int) -> None:
        self._arrivals: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._running: list[_Task] = []
        self._waiting: list[_Task] = []  # For memory, in order of arrival.
        self._changed = False  # Whether any that wait may now fit.
        self._clock = 0.0  # The `seconds` at which the last turn began, and newcomers start.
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

    def stop(self) -> None:
        """Ends every request after the present turn."""
        self._arrivals.put(None)

    def close(self) -> None:
        self.stop()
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
                    for task in (*self._running, *self._waiting):
                        self._end(task, StoppedError())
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
            task = min(self._running, key=lambda task: task.seconds)
            self._clock = max(self._clock, task.seconds)
            self._advance(task)

    def _admit(self) -> None:
        self._changed, now, spare = False, time.monotonic(), math.inf
        for task in list(self._waiting):
            if self._need(task) > spare:
                continue
            task.seconds, task.overtook = self._clock, spare < math.inf
            self._advance(task)
            if task.waiting_since is None:
                spare -= self._need(task)
            elif spare == math.inf and now - task.waiting_since > _PATIENCE:
                overtakers = (other for other in self._running if other.overtook)
                spare = self.pool.limit - sum(map(self._need, (task, *overtakers)))

    def _need(self, task: _Task) -> int:
        return self.pool.footprint(min(task.ticket.completion.room, self.pool.capacity))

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
