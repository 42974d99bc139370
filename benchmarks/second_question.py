"""The time to the first token of two questions about one document, each in a new process."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

from common import GRANITE, drop_from_page_cache, reference_document

import foveal
from foveal.host.memory import allocate
from foveal.host.threads import set_threads
from foveal.tools.bench.machine import machine

QUESTIONS = ["What does the assert statement do?", "How are names bound?", "What is a generator?"]


def first_token(
    model: str, file: Path, cache: Path | bool, question: str, threads: int, backed: int
) -> tuple:
    """Counts all but loading the model: tokenising, the prefix store and prefill."""
    set_threads(threads)
    session = foveal.Session(model, file, cache=cache)
    session.model.load()
    # Some virtual machines give free memory back to their host, and are slow to get it again.
    allocate((backed,), "uint8").fill(1)
    start = time.perf_counter()
    answer = session.ask(question, max_new_tokens=1)
    return time.perf_counter() - start, answer.prompt_tokens, answer.cached_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)
    text = reference_document(args.model, args.tokens).text

    with tempfile.TemporaryDirectory() as name:
        file, store = Path(name, "reference.txt"), Path(name, "store")
        file.write_text(text)

        def ask(question: str, cache: Path | bool = store, backed: int = 0) -> tuple:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(
                    first_token, (args.model, file, cache, question, args.threads, backed)
                )

        runs = {"first question, no store": [ask("Why?", False)], "first question": [ask("Why?")]}
        runs["later question"] = [ask(question) for question in QUESTIONS]
        size = sum(path.stat().st_size for path in store.rglob("*.safetensors"))
        runs["later, memory just freed"] = [ask(f"So: {q}", backed=2 * size) for q in QUESTIONS]
        if hasattr(os, "posix_fadvise"):
            drop_from_page_cache(store.rglob("*.safetensors"))
            runs["later question, from the disk"] = [ask("Which exceptions are named?")]

    print(f"{args.model}; {machine()}; {size / 1e6:.0f} MB stored")
    for label, results in runs.items():
        elapsed = statistics.median(result[0] for result in results)
        _, tokens, cached = results[0]
        ratio = runs["first question"][0][0] / elapsed
        print(f"{label:30} {elapsed:7.3f} s {ratio:6.1f}x  {cached} of {tokens} tokens cached")


if __name__ == "__main__":
    main()
