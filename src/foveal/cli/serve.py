"""`foveal serve`"""

import signal
from contextlib import closing
from functools import partial
from typing import Annotated

import typer

from foveal.cli import options
from foveal.cli.console import note
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.settings import DEFAULT_WEIGHTS, memory_size, parse_size


def serve(
    model: options.Model = options.DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="FOVEAL_API_KEY", help="The key that clients must send.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option("--allow-unauthenticated", help="Take any address or host name with no key."),
    ] = False,
    cache_memory: Annotated[str, typer.Option(help="For all caches in memory.")] = "4GB",
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="The most memory for each cache; exact rows then stay in a file."
        ),
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests running or waiting.")] = 64,
    max_body: Annotated[str, typer.Option(help="The largest request.")] = "8MB",
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    draft: options.Draft = "auto",
    no_cache: options.NoCache = False,
    threads: options.Threads = None,
) -> None:
    """Serve a model through OpenAI's, Anthropic's and Ollama's APIs."""
    total, body = parse_size("--cache-memory", cache_memory), parse_size("--max-body", max_body)
    each = memory_size(memory, "--memory")
    if each is not None and each > total:
        raise FovealError(f"--memory {memory} is more than --cache-memory {cache_memory}")
    if api_key is not None and not (api_key and all("!" <= c <= "~" for c in api_key)):
        raise FovealError("the API key must be printable ASCII, with no spaces, and not empty")
    options.need_extra("serve", "prometheus_client", "starlette", "uvicorn")
    from foveal.server.listen import Server, bind, url_of

    with bind(host, port, bool(api_key) or allow_unauthenticated) as listener:
        set_threads(threads)
        from foveal.loading.engine import start_engine
        from foveal.loading.opened import open_model
        from foveal.server.access import Access
        from foveal.server.app import create_app
        from foveal.server.engine_thread import EngineThread
        from foveal.server.gate import Limits
        from foveal.server.log import log_to_stderr
        from foveal.server.shutdown import Shutdown
        from foveal.session.drafts import Drafts

        opened = open_model(model, weights)
        drafts = Drafts(draft, opened)
        start = partial(
            start_engine, opened, threshold, not no_cache, memory=each, cache_memory=total
        )
        # The weights load on another thread, which Python could neither stop nor safely leave.
        handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            thread = EngineThread(start)
        finally:
            signal.signal(signal.SIGINT, handler)
        with closing(thread):
            if (tokens := thread.engine.capacity) < 2:
                limit = f"--memory {memory}" if memory else f"--cache-memory {cache_memory}"
                raise FovealError(f"{limit} is too small for any prompt")
            access, shutdown = Access(api_key, None if allow_unauthenticated else host), Shutdown()
            proposers = drafts.proposers(thread.engine.model)
            app = create_app(opened, thread, access, Limits(body, max_queue), shutdown, proposers)
            log_to_stderr()
            note(f"Serving {model} at {url_of(listener)}/v1 with up to {tokens} tokens a request")
            Server(app, shutdown.begin).run([listener])
