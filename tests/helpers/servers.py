"""Servers on loopback, inside the test's own process."""

import json
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
from prometheus_client.parser import text_string_to_metric_families

from foveal.loading.engine import start_engine
from foveal.loading.opened import open_model
from foveal.server.access import Access
from foveal.server.app import create_app
from foveal.server.engine_thread import EngineThread
from foveal.server.gate import Limits
from foveal.server.listen import Server, bind, url_of
from foveal.server.shutdown import Shutdown
from foveal.session.drafts import Drafts

WHY = [{"role": "user", "content": "Why?"}]
# The least that each route that runs the model takes.
BODIES = {
    "/v1/chat/completions": {"messages": WHY},
    "/v1/completions": {"prompt": "Why?"},
    "/v1/responses": {"input": "Why?"},
    "/v1/messages": {"messages": WHY},
    "/api/chat": {"messages": WHY},
    "/api/generate": {"prompt": "Why?"},
}


class Served(SimpleNamespace):
    """The clients are made on use, since most take a second to import."""

    @cached_property
    def client(self):
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, timeout=60)
        return self.stack.enter_context(client)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        client = Anthropic(base_url=self.url, api_key="key", max_retries=0, timeout=60)
        return self.stack.enter_context(client)

    @cached_property
    def ollama(self):
        from ollama import Client

        return self.stack.enter_context(Client(self.url, timeout=60))

    def chat(self, content="Why?", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        options = {"temperature": 0, "max_tokens": 8, **options}
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def complete(self, prompt, **options):
        options = {"temperature": 0, "max_tokens": 16, **options}
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    @contextmanager
    def open(self, path, body=None, method=None, **headers):
        """The response, before its body is read. A header's name has _ for -."""
        data = json.dumps(body).encode() if isinstance(body, (dict, list)) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(HTTPConnection(*self.address, timeout=60)) as connection:
            connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
            with connection.getresponse() as response:
                yield response

    def fetch(self, path, body=None, **headers):
        """The status and the raw text."""
        with self.open(path, body, **headers) as response:
            return response.status, response.read().decode()

    def post(self, path, body, length=None):
        """A socket that has sent a request as `client` would, and takes little of the reply."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(30)
        connection.connect(self.address)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return connection

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}

    def until_admitted(self, count):
        until(lambda: self.metrics()["foveal_requests_admitted"] == count)


@contextmanager
def running(
    folder,
    weights="float32",
    threshold=0,
    cache=True,
    memory=10**9,
    budget=None,
    api_key=None,
    host="localhost",
    body_bytes=10**6,
    requests=64,
):
    """By default nothing is approximated. `memory` is for all caches, and `budget` for each."""
    with ExitStack() as stack:
        opened = open_model(str(folder), weights)
        listener = stack.enter_context(bind("127.0.0.1", 0, False))
        start = partial(start_engine, opened, threshold, cache, memory=budget, cache_memory=memory)
        engine_thread, shutdown = stack.enter_context(closing(EngineThread(start))), Shutdown()
        access, limits = Access(api_key, host), Limits(body_bytes, requests)
        proposers = Drafts("auto", opened).proposers(engine_thread.engine.model)
        app = create_app(opened, engine_thread, access, limits, shutdown, proposers)
        server = Server(app, shutdown.begin)
        thread = threading.Thread(target=server.run, args=([listener],))
        url, address = url_of(listener), listener.getsockname()
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        yield Served(
            url=url,
            address=address,
            name=str(folder),
            stack=stack,
            opened=opened,
            engine_thread=engine_thread,
            model=engine_thread.engine.model,
            pool=engine_thread.engine.pool,
            server=server,
            thread=thread,
        )


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events_in(text):
    """The JSON objects of a stream, in either framing."""
    lines = (line.removeprefix("data: ") for line in text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]
