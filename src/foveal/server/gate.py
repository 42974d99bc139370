"""What every request passes first: the key, the queue's length and the body's size."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.server.errors import ApiError
from foveal.server.metrics import Metrics

_CLIENT_LEFT = 499  # As nginx logs it.


@dataclass(frozen=True)
class Limits:
    api_key: str | None
    body_bytes: int
    requests: int  # Running and waiting together.


class Gate:
    def __init__(self, app: ASGIApp, limits: Limits, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._admitted = 0
        metrics.admitted.set_function(lambda: self._admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        queues = scope["method"] == "POST"
        try:
            if scope["path"] != "/health":
                self._check(Headers(scope=scope), queues)
            self._admitted += queues
            try:
                await self._app(scope, self._bounded(receive), watched)
            finally:
                self._admitted -= queues
        except ApiError as error:
            await error.response()(scope, receive, watched)
        finally:
            route = getattr(scope.get("route"), "path", "")  # Never the client's own text.
            self._metrics.requests.labels(route, status).inc()

    def _check(self, headers: Headers, queues: bool) -> None:
        if (key := self._limits.api_key) is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        elif "origin" in headers and not _is_local(headers["origin"]):
            # Any page that the user visits could otherwise post to a server on their machine.
            raise ApiError(403, "requests from other sites' pages need a server with an API key")
        self._check_size(int(headers.get("content-length", 0)))
        if queues and self._admitted >= self._limits.requests:
            message = f"the queue is full at {self._limits.requests} requests; try again shortly"
            raise ApiError(429, message, code="queue_full")

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            message = f"the body is over the server's limit of {self._limits.body_bytes} bytes"
            raise ApiError(413, message, code="body_too_large")

    def _bounded(self, receive: Receive) -> Receive:
        """A body may come in chunks, with no length declared."""
        size = 0

        async def bounded() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        return bounded


def _is_local(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
