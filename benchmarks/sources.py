"""How often an answer's first source is the right page, and what finding the sources costs.

pages: asks questions whose page is known, and scores the sources of the right answers
cost: times answers about a stored document, with sources and without; needs a quiet machine
"""

import argparse
import re
import statistics
import tomllib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

from common import GRANITE, ratio, reference_document, seconds
from grading import Question, grade, read_quizzes, wilson

import foveal
from foveal.documents.document import Document, paged
from foveal.documents.excerpt import Excerpt
from foveal.host.threads import set_threads
from foveal.loading.opened import OpenedModel
from foveal.session.citations import Placement
from foveal.text.pieces import Located
from foveal.tools.bench.machine import machine

HERE = Path(__file__).parent
PAGE_CHARACTERS = 1000
Booklet = tuple[Document, list[tuple[Question, int]]]  # Each question with its page.


def booklets(which: str) -> Iterator[Booklet]:
    """Topics of the language reference, and then the documents of choosing.py, cut into pages."""
    entry = tomllib.loads((HERE / "sources_questions.toml").read_text("utf-8"))[which]
    names = entry["pages"]
    asked = [(Question(ask, answer), names.index(at) + 1) for at, ask, answer in entry["questions"]]
    yield paged("reference.pdf", [topics[name].strip() for name in names]), asked
    for quiz in read_quizzes(HERE / "choosing_questions.toml", which):
        pages, asked = [""], []
        for paragraph in quiz.document.text.split("\n\n"):
            if len(pages[-1]) >= PAGE_CHARACTERS:
                pages.append("")
            pages[-1] += f"{paragraph}\n\n"
        for question in (question for question in quiz.questions if question.answer):
            found = [n for n, x in enumerate(pages, 1) if re.search(question.answer, x, re.I)]
            asked += [(question, found[0])] if len(found) == 1 else []
        yield paged(quiz.document.name, [page.strip() for page in pages]), asked


def pages(args: argparse.Namespace) -> None:
    model, rows = foveal.SharedModel(args.model, cache=False), []
    for document, questions in booklets(args.set):
        session = foveal.Session(model, document)
        unplaced = Placement([Excerpt(document, 0, len(document.text))], Located([], "", None))
        for question, page in questions[: args.questions]:
            answer = session.ask(question.ask, max_new_tokens=args.new_tokens)
            session.reset()
            assert all(source.quote in document.text for source in answer.sources)
            by_words = unplaced.cite(None, f"{question.ask} {answer.text}")
            found = [[source.page for source in x] for x in (answer.sources, by_words)]
            hits = [page in found[0][:1], page in found[0], page in found[1][:1]]
            rows += [hits] if grade(question, answer.text) == "right" else [None]
    right = [row for row in rows if row]
    print(f"{args.model}: {len(right)} of {len(rows)} answers are right. Among those:")
    names = "the first source is the page", "some source is", "by shared words alone, the first is"
    for name, hits in zip(names, zip(*right, strict=True), strict=False):
        low, high = wilson(sum(hits), len(hits))
        print(f"  {name}: {sum(hits)}, {statistics.mean(hits):.0%} ({low:.0%} to {high:.0%})")


def cost(args: argparse.Namespace) -> None:
    """A later question, from its text to its `Answer`. A first one would hide the cost."""
    session = foveal.Session(args.model, reference_document(args.model, args.tokens), draft=None)
    chat_prompt = OpenedModel.chat_prompt

    def ask(is_cited: bool) -> None:
        # A prompt whose tokens are not located is not watched either.
        locating = lambda self, chat, locate=False: chat_prompt(self, chat, locate and is_cited)  # noqa: E731
        with patch.object(OpenedModel, "chat_prompt", locating):
            answer = session.ask("Explain the assert statement.", max_new_tokens=args.new_tokens)
        assert bool(answer.sources) == is_cited
        session.reset()

    ask(True)
    times = [[seconds(partial(ask, x)) for x in (True, False)] for _ in range(args.rounds)]
    cited, plain = zip(*times, strict=True)
    print(f"{args.model}, {args.tokens} tokens, up to {args.new_tokens} new; {machine()}")
    print(f"{statistics.median(plain):.2f} s without sources; with them {ratio(cited, plain)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["pages", "cost"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--set", choices=["scored", "tuning"], default="scored")
    parser.add_argument("--questions", type=int, help="at most so many for each document")
    parser.add_argument("--tokens", type=int, default=8000, help="of the document, for the cost")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    set_threads(args.threads)
    {"pages": pages, "cost": cost}[args.part](args)


if __name__ == "__main__":
    main()
