"""One request's way from the model's thread to its client."""

import asyncio
import json
import logging
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from foveal.engine.serving.completion import Completion, Delta, Request
from foveal.engine.serving.scheduler import Scheduler, StoppedError, Ticket
from foveal.server.errors import ApiError
from foveal.server.metrics import Metrics
from foveal.server.replies import Json, Reply, joined
from foveal.server.schemas import Body

KEEP_ALIVE_SECONDS = 2.0
# Waking for every token would take a core from the model, whose threads then wait for each other.
_GATHER_SECONDS = 0.1
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """Runs the request as it is sent, and cancels it if the client leaves."""

    def __init__(
        self, scheduler: Scheduler, metrics: Metrics, body: Body, request: Request, reply: Reply
    ) -> None:
        super().__init__()
        self._scheduler, self._metrics, self._body, self._reply = scheduler, metrics, body, reply
        self._completion = Completion(request, self._on_delta)
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._deltas: deque[Delta] = deque()
        self._listening, self._ended = body.stream, False
        self._failure: ApiError | None = None
        self._start: float | None = time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = Ticket(self._completion, self._on_end)
        self._scheduler.submit(ticket)
        sending = self._stream(send) if self._body.stream else self._whole(scope, receive, send)
        tasks = [asyncio.create_task(work) for work in (sending, _departure(receive))]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                with suppress(OSError):  # The client left during a write.
                    task.result()
        finally:
            ticket.cancelled = True
            for task in tasks:
                task.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._failure:
            await self._failure.response()(scope, receive, send)
        else:
            # Thousands of log probabilities take seconds to lay out.
            body = await asyncio.to_thread(self._reply.whole, self._deltas, self._completion.usage)
            await JSONResponse(body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for text in self._events():
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})

    async def _events(self) -> AsyncIterator[str]:
        counted = self._body.stream_options.include_usage
        extra = {"usage": None} if counted else {}
        ended = False
        while not ended:
            self._listening = True
            if not self._deltas:
                await self._wait(KEEP_ALIVE_SECONDS)
            self._listening, ended = False, self._ended
            deltas = joined([self._deltas.popleft() for _ in range(len(self._deltas))])
            if deltas:
                yield "".join(_event(self._reply.chunk(delta) | extra) for delta in deltas)
                await self._wait(_GATHER_SECONDS)
            elif not ended:
                yield ": keep-alive\n\n"
        if self._failure:
            yield _event(self._failure.body)
        elif counted:
            yield _event(self._reply.usage_chunk(self._completion.usage))
        yield "data: [DONE]\n\n"

    async def _wait(self, seconds: float) -> None:
        if not self._ended:
            timer = self._loop.call_later(seconds, self._news.set)
            await self._news.wait()
            timer.cancel()
            self._news.clear()

    # The model's thread calls the rest.

    def _on_delta(self, delta: Delta) -> None:
        self._deltas.append(delta)
        if self._start is not None:
            self._metrics.first_text.observe(time.perf_counter() - self._start)
            self._start = None
        if self._listening:
            self._listening = False
            self._wake()

    def _on_end(self, error: Exception | None) -> None:
        if isinstance(error, StoppedError):
            self._failure = ApiError(503, "the server is shutting down")
        elif error is not None:
            # Not its message, which might quote the prompt.
            place = "".join(traceback.format_tb(error.__traceback__))
            logging.getLogger("uvicorn.error").error("%s at\n%s", type(error).__name__, place)
            self._failure = ApiError(500, f"the model failed with {type(error).__name__}")
        self._metrics.count(self._completion.usage)
        self._ended = True
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._news.set)


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
