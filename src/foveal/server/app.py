"""The routes."""

from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from foveal.engine.drafts import ProposerFactory
from foveal.loading.opened import OpenedModel
from foveal.server.access import Access
from foveal.server.card import ModelCard
from foveal.server.engine_thread import EngineThread
from foveal.server.errors import ApiError
from foveal.server.exchange import Exchange
from foveal.server.gate import Gate, Limits
from foveal.server.intake import Intake
from foveal.server.log import Recorder
from foveal.server.metrics import Metrics
from foveal.server.prompts import Prompts
from foveal.server.protocols import listings
from foveal.server.protocols.base import Body
from foveal.server.protocols.chat_body import ChatBody
from foveal.server.protocols.completions import CompletionBody
from foveal.server.protocols.messages_body import MessagesBody
from foveal.server.protocols.ollama_body import OllamaChatBody, OllamaGenerateBody, OllamaShowBody
from foveal.server.protocols.responses_body import ResponsesBody
from foveal.server.shutdown import Shutdown

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(
    model: OpenedModel,
    thread: EngineThread,
    access: Access,
    limits: Limits,
    shutdown: Shutdown,
    proposers: ProposerFactory | None,
) -> ASGIApp:
    engine, metrics = thread.engine, Metrics(thread.engine)
    card = ModelCard(model.name, model.weights, engine.capacity, model.can_reason)
    prompts = Prompts(model, engine.settings, engine.capacity, proposers)
    intake = Intake(card, model.tokenizer, prompts, limits, shutdown)

    def answering(kind: type[Body]) -> Endpoint:
        async def answer(request: Request) -> Response:
            return Exchange(await intake.work(request, kind), thread, metrics, shutdown)

        return answer

    def counting(kind: type[Body], **fields: str) -> Endpoint:
        async def count(request: Request) -> Response:
            tokens = await intake.count_tokens(request, kind)
            return JSONResponse({**fields, "input_tokens": tokens})

        return count

    def fixed(body: dict[str, Any]) -> Endpoint:
        async def tell(request: Request) -> Response:
            return JSONResponse(body)

        return tell

    async def one_model(request: Request) -> Response:
        card.check_name(request.path_params["model"])
        return JSONResponse(listings.model(card))

    async def show(request: Request) -> Response:
        card.check_name((await intake.parse(request, OllamaShowBody)).model)
        return JSONResponse(listings.ollama_show(card))

    async def greet(request: Request) -> Response:
        return PlainTextResponse("Foveal is running")  # Ollama's clients look here for a server.

    async def health(request: Request) -> Response:
        if not thread.is_alive():
            raise ApiError(503, "the model's thread has stopped")
        return JSONResponse({"status": "ok"})

    async def report(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    posts = {
        "/v1/chat/completions": answering(ChatBody),
        "/v1/completions": answering(CompletionBody),
        "/v1/responses": answering(ResponsesBody),
        "/v1/responses/input_tokens": counting(ResponsesBody, object="response.input_tokens"),
        "/v1/messages": answering(MessagesBody),
        "/v1/messages/count_tokens": counting(MessagesBody),
        "/api/chat": answering(OllamaChatBody),
        "/api/generate": answering(OllamaGenerateBody),
        "/api/show": show,
    }
    gets = {
        "/v1/models": fixed(listings.models(card)),
        "/v1/models/{model:path}": one_model,
        "/api/tags": fixed(listings.ollama_models(card)),
        "/api/ps": fixed(listings.ollama_models(card)),
        "/api/version": fixed(listings.ollama_version()),
        "/": greet,
        "/health": health,
        "/metrics": report,
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    # CORS comes before the gate: a preflight has no key, and a page must be able to read a refusal.
    cors = Middleware(
        CORSMiddleware,
        allow_origin_regex=access.origins,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    middleware = [Middleware(Recorder, metrics), cors, Middleware(Gate, access, limits, metrics)]
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _lost}
    )


async def _lost(request: Request, error: Exception) -> Response:
    """For a path or a method that has no route."""
    assert isinstance(error, HTTPException)
    raise ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
