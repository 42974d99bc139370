"""`foveal serve` on loopback: its time per token, conversations under eviction, and its memory.

Needs the `serve` extra and `openai`.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import torch
from common import SMOL

from foveal.engine.bench import machine
from foveal.engine.runtime import Runtime
from foveal.engine.sample import reference_text

TOKENS = 128


@contextmanager
def server(model: str, *options: str) -> Iterator[openai.OpenAI]:
    command = [Path(sys.executable).parent / "foveal", "serve", "--model", model, "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as store,
        subprocess.Popen(
            [*command, *options],
            stderr=subprocess.PIPE,
            env=os.environ | {"FOVEAL_CACHE_DIR": store},
        ) as process,
    ):
        try:
            url = re.search(r"http://\S+", process.stderr.readline().decode())[0]
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        finally:
            process.terminate()


def metric(client: openai.OpenAI, name: str) -> float:
    with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as response:
        return float(re.search(rf"^{name} (\S+)", response.read().decode(), re.MULTILINE)[1])


def overhead(model: str, context: int, rounds: int) -> None:
    """Against a bare greedy loop on the same engine. A request's fixed costs are counted in."""
    runtime = Runtime(model, "int8", 0.01, False)
    ids = runtime.tokenizer.encode(reference_text()[: 8 * context], verbose=False)[:context]
    reader, stop = runtime.new_reader(), runtime.tokenizer.eos_token_id
    options = {"model": model, "prompt": ids, "max_tokens": TOKENS, "temperature": 0}
    options["logit_bias"] = {str(stop): -100}

    def bare() -> None:
        list(reader.read(ids[:-1]))
        token = ids[-1]
        for _ in range(TOKENS):
            token = int(reader.step(token).numpy().argmax())

    with server(model) as client:
        rivals = {
            "bare": bare,
            "whole": lambda: client.completions.create(**options),
            "streamed": lambda: list(client.completions.create(**options, stream=True)),
        }
        times = {name: [] for name in rivals}
        for _ in range(rounds + 1):
            for name, work in rivals.items():
                time.sleep(0.05)  # For the other process's threads to stop spinning.
                start = time.perf_counter()
                work()
                times[name].append((time.perf_counter() - start) / TOKENS)
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own[1:], times["bare"][1:], strict=True))
        print(f"{name:9} {statistics.median(own[1:]) * 1e3:6.2f} ms a token, {ratio - 1:+.1%}")


def converse(client: openai.OpenAI, model: str, number: int, turns: int) -> list[str]:
    messages = [{"role": "system", "content": reference_text()[:4000]}]
    for turn in range(turns):
        messages.append({"role": "user", "content": f"I am caller {number}. Tell me fact {turn}."})
        reply = client.chat.completions.create(
            model=model, messages=messages, seed=number, max_tokens=16
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return [message["content"] for message in messages]


def load(model: str, memory: str) -> None:
    with server(model, "--no-cache") as client:
        solo = [converse(client, model, number, 4) for number in range(16)]
    with server(model, "--cache-memory", memory) as client, ThreadPoolExecutor(16) as pool:
        for wave in range(8):
            numbers = range(16 * wave, 16 * wave + 16)
            talks = list(pool.map(lambda number: converse(client, model, number, 4), numbers))
            if wave == 0:
                same = sum(a == b for a, b in zip(talks, solo, strict=True))
                print(f"{same} of 16 concurrent conversations equal their solo runs")
            resident = metric(client, "process_resident_memory_bytes") / 1e6
            evictions = metric(client, "foveal_cache_evictions_total")
            print(f"{64 * (wave + 1):4} requests: {resident:.0f} MB, {evictions:.0f} evictions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cache-memory", default="300MB")
    parser.add_argument("--only", choices=["overhead", "load"])
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print(f"{args.model}; {machine()}")
    if args.only != "load":
        overhead(args.model, args.context, args.rounds)
    if args.only != "overhead":
        load(args.model, args.cache_memory)


if __name__ == "__main__":
    main()
