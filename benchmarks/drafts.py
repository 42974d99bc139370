"""Decoding with and without drafts, for five kinds of answer.

The targets for the default are 2.5x when an answer quotes or edits, and 0.97x at worst. With a
smaller model, it is 1.25x on the prose of SmolLM2-1.7B.
"""

import argparse
import statistics
from functools import partial

from common import SMOL, race, ratio

from foveal.documents.document import Document
from foveal.engine.drafts import ProposerFactory
from foveal.engine.engine import Engine
from foveal.engine.request import Request, Usage
from foveal.engine.sample import reference_text
from foveal.loading.engine import start_engine
from foveal.loading.opened import open_model
from foveal.session.drafts import Drafts
from foveal.session.prompt import build_prompt
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine
from foveal.tools.harness import Harness

_BEGINNING = " ".join(reference_text().split(" ")[:12])
_NOTE = (
    "Dear team, the meeting has been moved to Thursday, becuase the large room is taken on Monday. "
    "Please bring the reports that you recieved last week, and a list of open questions. We will "
    "start with the budget, go on to the plans for teh autumn, and finish before lunch. If you "
    "cannot come, send your notes to the office by Wednesday evening, so that we can definately "
    "read them out. Coffee and sandwiches will be provided."
)
# Each question, and how its answer starts: a small model does not copy unless it has begun to.
QUESTIONS = {
    "quotes": ("Copy the start of the document, word for word.", _BEGINNING),
    "edits": (
        f"Correct the spelling of this note, and change nothing else:\n\n{_NOTE}",
        _NOTE[:31],
    ),
    "explains": ("Explain in your own words what the assert statement is for.", ""),
    "code": ("Write a Python function that merges two sorted lists, with a test.", ""),
    "prose": ("Never mind the document. Tell a story about a lighthouse keeper.", ""),
}


def repeated_share(prompt: list[int], new: list[int]) -> float:
    """The share of the answer's tokens that end a run of four which also occurs earlier."""
    runs = list(zip(*((prompt + new)[shift:] for shift in range(4)), strict=False))
    return sum(runs.index(runs[-i]) < len(runs) - i for i in range(1, len(new) + 1)) / len(new)


def draft_costs(harness: Harness, ids: list[int]) -> None:
    def verify(count: int) -> None:
        harness.model.forward([sequence.decode_span(ids[100 : 101 + count], count + 1)])
        sequence.truncate(len(ids))

    harness.prefill(ids)
    with harness.sequence() as sequence:
        times = race({str(count): partial(verify, count) for count in (0, 1, 2, 3, 7, 15)}, 7)
    ratios = ", ".join(f"{n}: {seconds / times['0']:.2f}" for n, seconds in times.items())
    print(f"A step takes {1e3 * times['0']:.1f} ms. Its multiple, by drafted tokens: {ratios}")


def compare(
    engine: Engine, proposers: ProposerFactory | None, prompt: list[int], args: argparse.Namespace
) -> str:
    def answer(proposer: ProposerFactory | None) -> tuple[list[int], Usage]:
        sampling = engine.settings.sampling(prompt, args.new_tokens, args.temperature, seed=0)
        request, usage = Request([prompt], sampling, args.new_tokens, proposer=proposer), Usage()
        return [token for delta in engine.stream(request, usage) for token in delta.tokens], usage

    rounds = [(answer(None), answer(proposers)) for _ in range(args.rounds)]
    (new, _), (_, usage) = rounds[-1]
    plain, drafted = (
        [(len(new) - 1) / (x.last_token_time - x.first_token_time) for _, x in side]
        for side in zip(*rounds, strict=True)
    )
    is_same = all(tokens == new for pair in rounds for tokens, _ in pair)
    return (
        f"{statistics.median(plain):.1f} to {statistics.median(drafted):.1f} tokens/s, "
        f"{ratio(drafted, plain)}; {len(new)} tokens, {repeated_share(prompt, new):.0%} repeated; "
        f"{usage.accepted_tokens} of {usage.drafted_tokens} drafted ones accepted; "
        f"same answer: {is_same}\n    {engine.tokenizer.decode(new)[:160]!r}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--draft", default="auto", help="or a smaller model, or a drafter's folder")
    parser.add_argument("--kinds", nargs="+", choices=QUESTIONS, default=list(QUESTIONS))
    parser.add_argument("--characters", type=int, default=16000, help="of the document")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    opened = open_model(args.model, DEFAULT_WEIGHTS)
    drafts, tokenizer = Drafts(args.draft, opened), opened.tokenizer
    engine = start_engine(opened, DEFAULT_THRESHOLD, cache=False)
    document = Document("reference.txt", reference_text()[: args.characters])
    prompts = {
        kind: build_prompt(tokenizer, [document], question) + tokenizer.encode(start)
        for kind, (question, start) in QUESTIONS.items()
    }
    print(f"{args.model}, {len(prompts['quotes'])} tokens; {machine()}")
    draft_costs(Harness(opened, engine.model, engine.settings), prompts["quotes"])
    for kind in args.kinds:
        print(f"{kind}: {compare(engine, drafts.proposers(engine.model), prompts[kind], args)}")


if __name__ == "__main__":
    main()
