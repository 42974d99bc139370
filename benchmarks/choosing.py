"""Scores instruction models on questions about documents, for docs/choosing.md.

answer: asks the questions, as `foveal ask` does
speed: times `foveal ask` in a fresh process, and takes its peak memory; needs a quiet machine
table: only prints the table, with which the other two end
read: prints each answer with its grade

Answers and timings are added to `--results`, and a later run does only what is missing there.
Grades are not stored, so a better scorer needs no new run.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import FOLDER, FOVEAL, GRANITE, SMOL, reference_document
from grading import Question, Quiz, grade, read_quizzes, wilson
from warm_ask import peak, run

import foveal
from foveal.host.threads import set_threads
from foveal.session.prompt import chat_messages
from foveal.tools.bench.machine import machine

MODELS = [
    SMOL,
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    GRANITE,
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.3-2b-instruct",
    "HuggingFaceTB/SmolLM3-3B",
]
WEIGHTS = ["rot8", "int8", "int4", "float32"]
TIMED_TOKENS = 32
HEADINGS = ["Model", "Weights", "Right", "Wrong", "Declined", "Invented", "Score", "95% interval"]
HEADINGS += ["Prefill", "Decode", "Memory, GB"]


class Results:
    """A file of JSON lines, each a record of one model in one format, under a key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[tuple[str, str, str], dict[str, Any]] = {}
        for line in path.read_text("utf-8").splitlines() if path.exists() else []:
            if line.endswith("}"):  # A kill may have cut one.
                self._keep(json.loads(line))

    def get(self, model: str, weights: str, key: str) -> dict[str, Any] | None:
        return self._records.get((model, weights, key))

    def add(self, model: str, weights: str, key: str, **fields: object) -> None:
        record = {"model": model, "weights": weights, "key": key, **fields}
        self._keep(record)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(record)}")

    def _keep(self, record: dict[str, Any]) -> None:
        self._records[record["model"], record["weights"], record["key"]] = record


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._results = args, Results(args.results)
        self._quizzes = read_quizzes(args.questions, args.set)
        self._speed_key = f"{args.tokens} tokens, {args.threads} threads"

    def answer(self, model: str, weights: str) -> None:
        for quiz in self._quizzes:
            session = None
            for question in quiz.questions:
                key = self._key(quiz, question)
                if self._results.get(model, weights, key):
                    continue
                session = session or foveal.Session(
                    model, quiz.document, weights=weights, cache=False
                )
                session.reset()
                answer = session.ask(question.ask, max_new_tokens=self._args.new_tokens)
                fields = {k: v for k, v in vars(answer).items() if isinstance(v, str | int | float)}
                self._results.add(model, weights, key, **fields)

    def speed(self, model: str, weights: str) -> None:
        if self._results.get(model, weights, self._speed_key):
            return
        with tempfile.TemporaryDirectory() as folder:
            short, long = Path(folder, "short.txt"), Path(folder, "reference.txt")
            short.write_text("Nothing.")
            long.write_text(reference_document(model, self._args.tokens).text, "utf-8")
            ask = [FOVEAL, "ask", "--json", "--no-cache", "--model", model, "--weights", weights]
            ask += ["--draft", "none"]
            ask += ["--threads", str(self._args.threads), "-q", "Summarise this at length."]
            if weights != "float32":  # Prepares the model, and brings it into the page cache.
                run([*ask, short, "--max-new-tokens", "1"])
            size, line = peak([*ask, long, "--max-new-tokens", str(TIMED_TOKENS)])
        self._results.add(
            model, weights, self._speed_key, timing=json.loads(line), peak=size, machine=machine()
        )

    def read(self, model: str, weights: str) -> None:
        for question, text in self._answers(model, weights):
            print(f"{grade(question, text):9}{question.ask} {text!r}")

    def row(self, model: str, weights: str) -> list[str] | None:
        """A model's cells in the table, or None if nothing of it is measured."""
        answers, scores, speeds = self._answers(model, weights), ["not run"] + [""] * 5, [""] * 3
        is_scored = len(answers) == sum(len(quiz.questions) for quiz in self._quizzes)
        if is_scored:
            scores = _score_cells(answers)
        if timed := self._results.get(model, weights, self._speed_key):
            rates = [timed["timing"][f"{x}_tokens_per_second"] for x in ("prefill", "decode")]
            speeds = [f"{rate:.{int(rate < 20)}f}" if rate else "" for rate in rates]
            speeds.append(f"{timed['peak'] / 1e9:.1f}")
        return [Path(model).name, weights, *scores, *speeds] if is_scored or timed else None

    def _answers(self, model: str, weights: str) -> list[tuple[Question, str]]:
        return [
            (question, record["text"])
            for quiz in self._quizzes
            for question in quiz.questions
            if (record := self._results.get(model, weights, self._key(quiz, question)))
        ]

    def _key(self, quiz: Quiz, question: Question) -> str:
        """Changes with the prompt's wording, so that no answer outlives it."""
        asked = [chat_messages([quiz.document], question.ask), self._args.new_tokens]
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]


def _score_cells(answers: Sequence[tuple[Question, str]]) -> list[str]:
    held = Counter(grade(question, text) for question, text in answers if question.answer)
    absent = Counter(grade(question, text) for question, text in answers if not question.answer)
    good = held["right"] + absent["declined"]
    low, high = wilson(good, len(answers))
    counts = [held["right"], held["wrong"], held["declined"], absent["invented"]]
    return [*map(str, counts), f"{good / len(answers):.0%}", f"{100 * low:.0f} to {100 * high:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["answer", "speed", "table", "read"])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--set", choices=["scored", "tuning"], default="scored")
    questions = Path(__file__).with_name("choosing_questions.toml")
    parser.add_argument("--questions", type=Path, default=questions)
    parser.add_argument("--results", type=Path, default=FOLDER / "choosing.jsonl")
    parser.add_argument("--new-tokens", type=int, default=48, help="the longest answer")
    parser.add_argument("--tokens", type=int, default=2048, help="of the document that is timed")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)

    benchmark = Benchmark(args)
    entrants = [(model, weights) for model in args.models for weights in args.weights]
    if args.mode != "table":
        for model, weights in entrants:
            print(model, weights, file=sys.stdout if args.mode == "read" else sys.stderr)
            getattr(benchmark, args.mode)(model, weights)
    rows = filter(None, (benchmark.row(*entrant) for entrant in entrants))
    for cells in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
