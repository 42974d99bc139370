"""What best-of-n costs over one answer, and whether a model can judge answers about a document."""

import argparse
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import foveal
from foveal.decode import BestOf
from foveal.documents.document import section
from foveal.engine.sample import reference_text
from foveal.host.threads import set_threads
from foveal.models.base import Floats, Span
from foveal.session.judge import OwnJudge
from foveal.session.prompter import Prompter
from foveal.session.question import Question

QUESTION = "Explain in detail, in several paragraphs, what this text says."
PLACES = ("vault", "garage", "cellar", "attic", "office", "harbour", "tower", "kitchen")


def longest(questions: list[str], answers: list[str]) -> list[int]:
    return [len(answer) for answer in answers]


def show_costs(session: foveal.Session, tokens: int, repeats: int) -> None:
    model, passes = session.model.engine.model, []
    forward = model.forward

    def counted(spans: Sequence[Span]) -> Floats:
        passes.append(len(spans))
        return forward(spans)

    model.forward = counted  # type: ignore[method-assign]
    choices: dict[str, Any] = {
        "One answer": None,
        "4 samples, by a reward": BestOf(4, reward=longest),
        "8 samples, by a reward": BestOf(8, reward=longest),
        "4 samples, judged by the model": 4,
    }
    for name, best_of in choices.items():
        seconds = []
        for _ in range(repeats):
            session.reset()
            passes.clear()
            start = time.process_time()
            session.ask(QUESTION, max_new_tokens=tokens, best_of=best_of)
            seconds.append(time.process_time() - start)
        print(f"{name}: {len(passes)} passes, {statistics.median(seconds):.2f} s of CPU time")


def show_verdicts(session: foveal.Session, codes: dict[str, list[int]]) -> None:
    """Each pair is the document's code and another, in the same sentence."""
    prompter, margins = Prompter(session.model, session.settings, True), []
    sections = [section(document) for document in session.documents]
    for place, pair in codes.items():
        question = Question(f"What is the code of the {place}?")
        prompt = prompter.opened_by(sections, question).prompt
        answers = [f"The code of the {place} is {code}." for code in pair]
        judge = OwnJudge(prompter, prompt, prompter.request(prompt))
        right_first, wrong_first = judge(question.text, answers, answers[::-1])
        margins.append((right_first + 1 - wrong_first) / 2)
    wins = sum(margin > 0.5 for margin in margins)
    print(f"The right answer wins {wins} of {len(codes)}, at {statistics.mean(margins):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--characters", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    set_threads(1)  # CPU time would count the spinning of others.
    draws, size = random.Random(0), args.characters // len(PLACES)
    codes = {place: draws.sample(range(1000, 10000), 2) for place in PLACES}
    text = "\n\n".join(
        f"{reference_text()[at * size :][:size]}\n\nThe code of the {place} is {codes[place][0]}."
        for at, place in enumerate(PLACES)
    )
    session = foveal.Session(args.model, foveal.Document("notes.txt", text), cache=False)
    print(session.ask(QUESTION, max_new_tokens=1).prompt_tokens, "prompt tokens")
    if args.repeats:
        show_costs(session, args.tokens, args.repeats)
    show_verdicts(session, codes)


if __name__ == "__main__":
    main()
