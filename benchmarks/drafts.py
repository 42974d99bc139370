"""Decoding with and without `--draft lookup`, for answers that quote a document and that do not.

The targets are 1.5x for the first kind, and no less than 0.95x for the second.
"""

import argparse
from functools import partial

from common import SMOL, race

from foveal.documents.document import Document
from foveal.engine.engine import Engine
from foveal.engine.request import Request, Usage
from foveal.engine.sample import reference_text
from foveal.engine.sequence import SequenceState
from foveal.loading.engine import start_engine
from foveal.loading.opened import open_model
from foveal.models.base import Model
from foveal.session.drafts import Draft, open_draft, proposer_factory
from foveal.session.prompt import build_prompt
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine

_BEGINNING = " ".join(reference_text().split(" ")[:12])
# Each question, and how its answer starts: a small model does not copy unless it has begun to.
QUESTIONS = {
    "copies": ("Copy the start of the document, word for word.", _BEGINNING),
    "explains": ("What does the assert statement do?", ""),
    "strays": ("Never mind the document. How do I bake bread? List the steps.", ""),
}


def repeated_share(prompt: list[int], new: list[int]) -> float:
    """The share of the answer's tokens that end a run of four which also occurs earlier."""
    runs = list(zip(*((prompt + new)[shift:] for shift in range(4)), strict=False))
    return sum(runs.index(runs[-i]) < len(runs) - i for i in range(1, len(new) + 1)) / len(new)


def draft_costs(model: Model, ids: list[int]) -> None:
    sequence = SequenceState(model)
    sequence.set_prompt(ids)
    while not sequence.is_prefilled:
        model.forward([span := sequence.prefill_span()])
        sequence.commit(span)

    def verify(count: int) -> None:
        model.forward([sequence.decode_span(ids[100 : 101 + count], count + 1)])
        sequence.truncate(len(ids))

    times = race({str(count): partial(verify, count) for count in (0, 1, 2, 3, 7, 15)}, 7)
    ratios = ", ".join(f"{n}: {seconds / times['0']:.2f}" for n, seconds in times.items())
    print(f"A step takes {1e3 * times['0']:.1f} ms. Its multiple, by drafted tokens: {ratios}")


def compare(engine: Engine, draft: Draft, prompt: list[int], args: argparse.Namespace) -> str:
    answers, usages = {}, {}
    proposers = {"plain": None, "drafts": proposer_factory(draft, engine.model)}

    def answer(name: str) -> None:
        greedy = engine.settings.sampling(prompt, args.new_tokens, temperature=0, seed=None)
        request = Request([prompt], greedy, args.new_tokens, proposer=proposers[name])
        usages[name] = Usage()
        answers[name] = [t for delta in engine.stream(request, usages[name]) for t in delta.tokens]

    # The untimed first round prefills the prompt.
    times = race({name: partial(answer, name) for name in proposers}, args.rounds)
    new, usage = answers["plain"], usages["drafts"]
    return (
        f"{len(new) / times['plain']:.1f} to {len(new) / times['drafts']:.1f} tokens/s, "
        f"{times['plain'] / times['drafts']:.2f}x; {len(new)} tokens, "
        f"{repeated_share(prompt, new):.0%} repeated; {usage.accepted_tokens} of "
        f"{usage.drafted_tokens} drafted ones accepted; same answer: {new == answers['drafts']}\n"
        f"    {engine.tokenizer.decode(new)[:160]!r}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--draft", default="lookup", help="or a drafter's folder")
    parser.add_argument("--characters", type=int, default=16000, help="of the document")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    opened = open_model(args.model, DEFAULT_WEIGHTS)
    draft, tokenizer = open_draft(args.draft, opened), opened.tokenizer
    engine = start_engine(opened, DEFAULT_THRESHOLD, cache=False)
    document = Document("reference.txt", reference_text()[: args.characters])
    prompts = {
        kind: build_prompt(tokenizer, [document], question) + tokenizer.encode(start)
        for kind, (question, start) in QUESTIONS.items()
    }
    print(f"{args.model}, {len(prompts['copies'])} tokens; {machine()}")
    draft_costs(engine.model, prompts["copies"])
    for kind, prompt in prompts.items():
        print(f"{kind}: {compare(engine, draft, prompt, args)}")


if __name__ == "__main__":
    main()
