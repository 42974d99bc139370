"""One line and one count for each request. Neither holds anything of its body or headers."""

import logging
import time
import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal import system
from foveal.engine.request import Usage
from foveal.server.metrics import Metrics

_CLIENT_LEFT = 499  # As nginx logs it.
_logger = logging.getLogger("foveal.server")


@dataclass
class Record:
    """What is known of a request so far. Its ASGI scope holds it as "record"."""

    start: float = field(default_factory=time.perf_counter)
    status: int = _CLIENT_LEFT
    usage: Usage | None = None  # Once the engine has the request.
    end: str | None = None  # Why the answer ended, or an error's code.

    def __str__(self) -> str:
        parts = [str(self.status), f"time={time.perf_counter() - self.start:.3f}s"]
        if usage := self.usage:
            if usage.first_token_time:
                parts.append(f"first_token={usage.first_token_time - self.start:.3f}s")
            parts.append(f"prompt={usage.prompt_tokens} cached={usage.cached_tokens}")
            parts.append(f"completion={usage.completion_tokens}")
        if self.end:
            parts.append(f"end={self.end}")
        return " ".join(parts)


class Recorder:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = Record()

        async def watched(message: Message) -> None:
            record.status = message.get("status", record.status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            route = getattr(scope.get("route"), "path", "")  # Never the client's own text.
            self._metrics.requests.labels(route, record.status).inc()
            address, *_ = scope.get("client") or ["-"]
            path = route or quote(scope["path"][:80], errors="replace")
            _logger.info("%s %.16s %s %s", address, scope["method"], path, record)


def log_failure(error: Exception) -> None:
    """Logs where it was raised, but not its message, which might quote the prompt."""
    place = "".join(traceback.format_tb(error.__traceback__, limit=-10))
    _logger.error("%s at\n%s", type(error).__name__, place.rstrip())


def log_to_stderr() -> None:
    """Drops lines while a pipe is full, since one that nobody reads would stop the server."""

    def show_if_room(*warning: Any) -> None:
        if system.stderr_has_room():
            show(*warning)

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(lambda _: system.stderr_has_room())
    logging.getLogger().addHandler(handler)  # uvicorn's and asyncio's lines pass it too.
    _logger.setLevel(logging.INFO)
    show, warnings.showwarning = warnings.showwarning, show_if_room  # type: ignore[assignment]
    warnings.filterwarnings("ignore", module=r"foveal\.documents\.")  # They quote clients' files.
