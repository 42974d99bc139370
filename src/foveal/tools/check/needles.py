"""Facts planted in a text, and questions that only a model that finds them can answer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from foveal.documents.document import Document
from foveal.engine.tokens import common_prefix
from foveal.errors import FovealError
from foveal.progress import Step
from foveal.session.prompt import build_prompt, shortened
from foveal.text.tokenizer import Tokenizer
from foveal.tools.harness import Harness

ANSWER_TOKENS = 24
_PLACES = {0.1: "harbour", 0.3: "library", 0.5: "orchard", 0.7: "tower", 0.9: "bakery"}


@dataclass(frozen=True)
class Fact:
    depth: float  # The share of the text that comes before it.
    statement: str
    question: str
    answer: str


@dataclass(frozen=True)
class Needle:
    depth: float
    code: str
    prompt: list[int]


def _codes() -> list[Fact]:
    numbers = random.Random(0).sample(range(1000, 10000), len(_PLACES))
    topics = {depth: f"secret code of the {place}" for depth, place in _PLACES.items()}
    return [
        Fact(depth, f"The {topic} is {code}.", f"What is the {topic}?", str(code))
        for (depth, topic), code in zip(topics.items(), numbers, strict=True)
    ]


def plant(
    tokenizer: Tokenizer, document: Document, facts: Sequence[Fact] = ()
) -> tuple[list[int], list[Needle]]:
    """Returns the tokens that all the needles' prompts begin with, and the needles.

    facts: by rising depth. The default is five secret codes.
    """
    text, facts = document.text, facts or _codes()
    for fact in reversed(facts):
        at = int(fact.depth * len(document.text))
        at = max(text.rfind("\n", max(at - 200, 0), at), 0) or at  # Between lines, if one is near.
        text = f"{text[:at]}\n\n{fact.statement}\n\n{text[at:]}"
    planted = [Document(document.name, text)]
    needles = [
        Needle(fact.depth, fact.answer, build_prompt(tokenizer, planted, fact.question))
        for fact in facts
    ]
    first = needles[0].prompt[:-1]
    return first[: min(common_prefix(first, needle.prompt) for needle in needles)], needles


def fitted(
    document: Document,
    tokenizer: Tokenizer,
    context_length: int | None,
    max_tokens: int | None = None,
    facts: Sequence[Fact] = (),
) -> tuple[Document, str | None]:
    """Cuts a text so that the needles and their answers fit. Returns as `shortened` does."""
    if context_length is not None:
        needles = plant(tokenizer, Document(document.name, "."), facts)[1]
        frame = max(len(needle.prompt) for needle in needles)
        room = context_length - frame - 2 * ANSWER_TOKENS  # Twice, as planting can split tokens.
        if room < 1:
            raise FovealError(
                f"the model's window of {context_length} tokens is too short to check"
            )
        max_tokens = room if max_tokens is None else min(max_tokens, room)
    return shortened(document, tokenizer, max_tokens)


def is_found(harness: Harness, needle: Needle) -> bool:
    return needle.code in harness.answer(needle.prompt, ANSWER_TOKENS)


def find_all(harness: Harness, needles: list[Needle]) -> list[bool]:
    found = []
    with Step("Asking for the planted facts", len(needles), "facts") as step:
        for needle in needles:
            found.append(is_found(harness, needle))
            step.advance()
    return found
