"""`foveal serve` on loopback: its time per token, and how requests fare beside each other.

Needs the `serve` extra and `openai`.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import openai
from common import FOVEAL, SMOL, reference_document, seconds

from foveal.engine.request import Request
from foveal.engine.sample import reference_text
from foveal.engine.sampling import SamplingParams
from foveal.loading.engine import start_engine
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine

TOKENS = 64


@contextmanager
def server(model: str, *options: str) -> Iterator[openai.OpenAI]:
    command = [FOVEAL, "serve", "--model", model, "--port", "0", "--draft", "none"]
    with (
        tempfile.TemporaryDirectory() as store,
        subprocess.Popen(
            [*command, *options],
            stderr=subprocess.PIPE,
            env=os.environ | {"FOVEAL_CACHE_DIR": store},
        ) as process,
    ):
        try:
            lines = (re.search(r"http://\S+", line.decode()) for line in process.stderr)
            url = next(filter(None, lines))[0]  # A warning may come first.
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        finally:
            process.terminate()


def metric(client: openai.OpenAI, name: str) -> float:
    with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as response:
        return float(re.search(rf"^{name} (\S+)", response.read().decode(), re.MULTILINE)[1])


def overhead(model: str, context: int, rounds: int) -> None:
    """Compares the server with its engine alone, by a long reply's time less a 1-token one's."""
    opened = open_model(model, DEFAULT_WEIGHTS)
    engine = start_engine(opened, DEFAULT_THRESHOLD, cache=False)
    text = reference_document(model, context).text
    ids = opened.tokenizer.encode_in_full(text, add_special=True).ids
    bias = dict.fromkeys(engine.settings.stop_tokens, -100)
    options = {"model": model, "prompt": text, "temperature": 0}
    options["logit_bias"] = {str(token): value for token, value in bias.items()}

    def bare(max_tokens: int) -> None:
        list(engine.stream(Request([ids], SamplingParams(0, logit_bias=bias), max_tokens)))

    def timed(work: Callable[..., object], count: int) -> float:
        time.sleep(0.05)  # For the other process's threads to stop spinning.
        return seconds(lambda: work(max_tokens=count))

    with server(model) as client:
        whole = partial(client.completions.create, **options)
        rivals = {
            "bare": bare,
            "whole": whole,
            "streamed": lambda **o: list(whole(stream=True, **o)),
        }
        runs = [
            {name: (timed(work, 1), timed(work, TOKENS + 1)) for name, work in rivals.items()}
            for _ in range(rounds + 1)
        ][1:]
    each = [{name: (long - one) / TOKENS for name, (one, long) in run.items()} for run in runs]
    for name in rivals:
        first = statistics.median(run[name][0] for run in runs)
        token = statistics.median(run[name] for run in each)
        low, middle, high = statistics.quantiles(run[name] / run["bare"] - 1 for run in each)
        print(
            f"{name:9} first token {first * 1e3:5.1f} ms, then {token * 1e3:5.2f} ms each: "
            f"{middle:+.1%} (quartiles {low:+.1%} and {high:+.1%})"
        )


def converse(client: openai.OpenAI, model: str, number: int, turns: int) -> list[str]:
    document = f"Document {number % 5}\n\n{reference_text()[:4000]}"  # More than the memory holds.
    messages = [{"role": "system", "content": document}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"I am caller {number}. Tell me fact {turn}."})
        reply = client.chat.completions.create(
            model=model, messages=messages, seed=number, max_tokens=16
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return [message["content"] for message in messages]


def load(model: str, memory: str, callers: int, waves: int) -> None:
    with server(model, "--no-cache") as client:
        solo = [converse(client, model, number, 4) for number in range(callers)]
    with server(model, "--cache-memory", memory) as client, ThreadPoolExecutor(callers) as pool:
        for wave in range(waves):
            numbers = range(callers * wave, callers * (wave + 1))
            talks = list(pool.map(lambda number: converse(client, model, number, 4), numbers))
            if wave == 0:
                same = sum(a == b for a, b in zip(talks, solo, strict=True))
                print(f"{same} of {callers} concurrent conversations equal their solo runs")
            resident = metric(client, "process_resident_memory_bytes") / 1e6
            evictions = metric(client, "foveal_cache_evictions_total")
            print(f"{4 * numbers.stop:4} requests: {resident:.0f} MB, {evictions:.0f} evictions")


def clients(client: openai.OpenAI, model: str, callers: int, rounds: int) -> None:
    """Tokens a second on short prompts, for one client and for several at once."""

    def rate(count: int) -> float:
        def ask(number: int) -> int:
            options = {"max_tokens": TOKENS, "seed": number}
            reply = client.completions.create(model=model, prompt=f"Story {number}:", **options)
            return reply.usage.completion_tokens

        start = time.perf_counter()
        return sum(pool.map(ask, range(count))) / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as pool:
        runs = [(rate(1), rate(callers)) for _ in range(rounds + 1)][1:]
    one, many = map(statistics.median, zip(*runs, strict=True))
    print(f"tokens a second: {one:.0f} for one client, {many:.0f} for {callers}: {many / one:.2f}x")


def pause(client: openai.OpenAI, model: str, context: int) -> None:
    """The longest gap in a stream's text while another request's prompt is read."""
    text, times = reference_document(model, context).text, []
    # A letter, for a stream with no end. A token that is part of a character would send no text.
    letter = open_model(model, DEFAULT_WEIGHTS).tokenizer.encode_in_full("a").ids[-1]
    with ThreadPoolExecutor(1) as pool:
        options = {"model": model, "max_tokens": 4096, "logit_bias": {str(letter): 100}}
        with client.completions.create(prompt="Once", stream=True, **options) as stream:
            next(stream)
            other = pool.submit(client.completions.create, model=model, prompt=text, max_tokens=1)
            times.append(time.perf_counter())
            for _ in (chunk for chunk in stream if chunk.choices[0].text):
                times.append(time.perf_counter())
                if other.done():
                    break
        tokens = other.result().usage.prompt_tokens
    longest = max(later - earlier for earlier, later in pairwise(times))
    print(f"longest pause while {tokens} tokens are read: {longest:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--cache-memory", default="300MB")
    parser.add_argument("--callers", type=int, default=16, help="conversations at once")
    parser.add_argument("--waves", type=int, default=8, help="of that many conversations")
    parser.add_argument("--only", choices=["overhead", "load", "clients", "pause"])
    parser.add_argument("--clients", type=int, default=8, help="at once, on short prompts")
    parser.add_argument("--long-context", type=int, default=8000, help="read beside a stream")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # The client, of /v1/completions.
    print(f"{args.model}; {machine()}")
    if args.only in (None, "overhead"):
        overhead(args.model, args.context, args.rounds)
    if args.only in (None, "load"):
        load(args.model, args.cache_memory, args.callers, args.waves)
    if args.only in (None, "clients", "pause"):
        with server(args.model, "--no-cache") as client:
            if args.only != "pause":
                clients(client, args.model, args.clients, min(args.rounds, 5))
            if args.only != "clients":
                pause(client, args.model, args.long_context)


if __name__ == "__main__":
    main()
