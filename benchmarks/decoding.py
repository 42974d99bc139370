"""Speeds of the loop that `foveal chat` and `Session` run. Linux only.

idle: prefill and decoding, against another installation's `foveal` command
busy: decoding on two threads against one, while another program takes one of two cores
python: the share of a decoding step that is spent outside the call to C++
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from common import FOVEAL, SMOL, ratio, reference_document

import foveal
from foveal.host.native import lib
from foveal.host.threads import set_threads
from foveal.tools.bench.machine import machine

QUESTION = "Explain the assert statement at length, with many examples."
Ask = Callable[[str], dict[str, Any]]  # From a question to the JSON of its answer.
Answers = list[dict[str, Any]]


@contextmanager
def chat(program: Path, threads: int, args: argparse.Namespace) -> Iterator[Ask]:
    """A `foveal chat` that starts over for each question, and reuses only a shared prefix."""
    command = [program, "chat", "--json", "--no-cache", "--model", args.model]
    command += ["--threads", str(threads), "--max-new-tokens", str(args.new_tokens)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as child:

        def ask(question: str) -> dict[str, Any]:
            print("/reset", " ".join(question.split()), sep="\n", file=child.stdin, flush=True)
            # An answer ends with its figures on stderr, and a failure with a line of its own.
            while " new tokens" not in (note := child.stderr.readline()):
                if not note or note.startswith("error"):
                    raise SystemExit(f"{program} failed: {note}")
            return json.loads(child.stdout.readline())

        yield ask


@contextmanager
def one_of_two_cores_taken() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    if len(cores) != 2:
        raise SystemExit("this needs exactly two cores: run it under `taskset -c 0,1`")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, {min(cores)})
            yield
        finally:
            spinner.kill()


def take_turns(first: Ask, second: Ask, questions: list[str]) -> tuple[Answers, Answers]:
    answers: dict[Ask, Answers] = {first: [], second: []}
    for number, question in enumerate(questions):
        for ask in (first, second)[:: -1 if number % 2 else 1]:
            time.sleep(0.05)  # For the other process's threads to stop spinning.
            answers[ask].append(ask(question))
    return answers[first], answers[second]


def report(phase: str, names: tuple[str, str], first: Answers, second: Answers) -> None:
    a, b = ([x[f"{phase}_tokens_per_second"] for x in answers] for answers in (first, second))
    if None in a + b:
        raise SystemExit("the model answered with one token, so there is no decoding to time")
    print(
        f"{phase}, tokens a second: {names[0]} {statistics.median(a):.1f}, "
        f"{names[1]} {statistics.median(b):.1f}; ratio {ratio(a, b)}"
    )


def describe(first: Answers, second: Answers) -> None:
    same = sum(a["answer"] == b["answer"] for a, b in zip(first, second, strict=True))
    last = first[-1]
    print(
        f"{last['cached_tokens']} of {last['prompt_tokens']} prompt tokens cached, and "
        f"{last['new_tokens']} new; the same answer in {same} of {len(first)} rounds"
    )


def idle(text: str, args: argparse.Namespace) -> None:
    # Each prompt starts with its own number, so that all of the text is computed again.
    questions = [f"{number}. {text} {QUESTION}" for number in range(args.rounds + 1)]
    with chat(FOVEAL, args.threads, args) as ours, chat(args.other, args.threads, args) as theirs:
        take_turns(ours, theirs, questions[:1])
        answers = take_turns(ours, theirs, questions[1:])
    describe(*answers)
    for phase in ("prefill", "decode"):
        report(phase, ("this", "other"), *answers)


def busy(text: str, args: argparse.Namespace) -> None:
    question, program = f"{text} {QUESTION}", args.other or FOVEAL
    with chat(program, 2, args) as two, chat(program, 1, args) as one:
        take_turns(two, one, [question])
        with one_of_two_cores_taken():
            answers = take_turns(two, one, [question] * args.rounds)
    describe(*answers)
    report("decode", ("two threads", "one thread"), *answers)


def python(text: str, args: argparse.Namespace) -> None:
    """The stopwatch's own cost counts as Python's."""
    document = foveal.Document("reference.txt", text)
    session = foveal.Session(args.model, document, cache=False, draft=None)
    session.read()
    run, calls = lib.ForwardPass.run, []

    def timed_run(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = run(*arguments)
        calls.append((start, time.perf_counter()))
        return result

    outside, steps = [], []
    with patch.object(lib.ForwardPass, "run", timed_run):
        for _ in range(args.rounds):
            session.reset()
            count = session.ask(QUESTION, max_new_tokens=args.new_tokens).new_tokens
            if count < 2 or len(calls) < count:
                raise SystemExit("this needs a native family, and an answer of several tokens")
            (_, first_token), *later = calls[-count:]
            steps.append((later[-1][1] - first_token) / len(later))
            outside.append(steps[-1] - statistics.fmean(stop - start for start, stop in later))
    print(
        f"{len(later)} steps of {1e3 * statistics.median(steps):.2f} ms, with "
        f"{1e6 * statistics.median(outside):.0f} µs outside C++; share {ratio(outside, steps)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measures = {"idle": idle, "busy": busy, "python": python}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tokens", type=int, default=2000, help="of the document")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--other", type=Path, help="a `foveal` command; `busy` then times only it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2, help="for `idle` and `python`")
    args = parser.parse_args()
    if args.measure == "idle" and not args.other:
        parser.error("idle needs --other")
    set_threads(args.threads)
    print(f"{args.model}; {machine()}")
    measures[args.measure](reference_document(args.model, args.tokens).text, args)


if __name__ == "__main__":
    main()
