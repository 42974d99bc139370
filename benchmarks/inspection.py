"""What `foveal inspect` costs beside a prefill, and whether it points to the right passage."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import FOVEAL, SMOL, race, reference_document

from foveal import Document, probe
from foveal.engine.request import Request
from foveal.loading.engine import start_engine
from foveal.loading.opened import OpenedModel, open_model
from foveal.session.prompt import build_prompt, locate_document
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.inspect import page, run
from foveal.tools.inspect.passages import attribute

QUESTION = "What does the assert statement do?"
FACTS = {
    "The night train to Brindlemouth leaves from platform nine.": (
        "Which platform does the night train to Brindlemouth leave from?"
    ),
    "The observatory's cat is named Pretzel.": "What is the observatory's cat named?",
    "The old bridge was rebuilt in granite after the flood of 1893.": (
        "What was the old bridge rebuilt in after the flood?"
    ),
    "Tickets for the regatta cost fourteen shillings.": "How much do regatta tickets cost?",
    "The winning marrow weighed 61 pounds.": "What did the winning marrow weigh?",
    "The spare key hangs behind the kitchen clock.": "Where does the spare key hang?",
    "The orchestra tunes to an oboe made in Lyon.": "Where was the orchestra's oboe made?",
    "Swallows return to the valley in the second week of April.": (
        "When do swallows return to the valley?"
    ),
}


def cost(opened: OpenedModel, document: Document, rounds: int) -> None:
    """In one process. Each run loads its model, as a command does, but imports nothing."""

    def prefill() -> None:
        request = Request([build_prompt(opened.tokenizer, [document], QUESTION)], max_new_tokens=0)
        list(start_engine(opened, DEFAULT_THRESHOLD, cache=False).stream(request))

    def inspect(question: str | None) -> None:
        options = {"max_new_tokens": 128, "samples": 256}
        page.render(*run.inspect(opened, DEFAULT_THRESHOLD, [document], question, **options))

    rivals: dict[str, Callable[[], object]] = {
        "prefill": prefill,
        "inspect": partial(inspect, None),
        "inspect -q": partial(inspect, QUESTION),
    }
    times = race(rivals, rounds)
    for name, seconds in times.items():
        print(f"{name:12}{seconds:6.1f} s{seconds / times['prefill']:6.2f} prefills", flush=True)


def command(model: str, document: Document) -> None:
    """The whole command's peak memory, with Python and its imports."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(document.text, "utf-8")
        options = ["-q", QUESTION, "--model", model, "-o", "page.html"]
        child = subprocess.Popen(
            [FOVEAL, "inspect", "text.txt", *options], cwd=folder, stdout=subprocess.DEVNULL
        )
        _, failed, usage = os.wait4(child.pid, 0)
    if failed:
        raise SystemExit("foveal inspect failed")
    print(f"peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)


def passages(opened: OpenedModel, document: Document) -> None:
    """Plants facts at even depths and asks for each."""
    text, tokenizer = document.text, opened.tokenizer
    engine = start_engine(opened, DEFAULT_THRESHOLD, cache=False, modules=True)
    for number, fact in reversed(list(enumerate(FACTS))):
        at = text.rfind("\n\n", 0, int((number + 0.5) / len(FACTS) * len(document.text)))
        text = f"{text[:at]}\n\n{fact}{text[at:]}"
    planted = Document(document.name, text)
    for fact, question in FACTS.items():
        prompt = build_prompt(tokenizer, [planted], question)
        list(engine.stream(Request([prompt[:-1]], max_new_tokens=0)))
        request = Request([prompt], engine.settings.sampling(prompt, 24, 0, None), 24)
        with probe.capture(engine.model.module, answer_from=len(prompt)) as trace:
            answer = [token for delta in engine.stream(request) for token in delta.tokens]
        spans = locate_document(tokenizer, planted, question)
        _, found = attribute(trace, text, spans, [tokenizer.decode([x]) for x in answer])
        ranks = (f"rank {n} with {x.weight:.1%}" for n, x in enumerate(found, 1) if x.text == fact)
        print(f"{next(ranks, 'not listed'):18}{fact}\n{'':18}{tokenizer.decode(answer)!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["memory", "time", "passages"])
    args = parser.parse_args()
    opened, document = (
        open_model(args.model, DEFAULT_WEIGHTS),
        reference_document(args.model, args.tokens),
    )
    if args.only in (None, "memory"):
        command(args.model, document)
    if args.only in (None, "time"):
        cost(opened, document, args.rounds)
    if args.only in (None, "passages"):
        passages(opened, document)


if __name__ == "__main__":
    main()
