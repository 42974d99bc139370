"""Facts planted in a text, and questions that only a model that finds them can answer."""

import random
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
class Needle:
    depth: float
    code: str
    prompt: list[int]


def plant(tokenizer: Tokenizer, document: Document) -> tuple[list[int], list[Needle]]:
    """Returns the tokens that all the needles' prompts begin with, and the needles."""
    numbers = random.Random(0).sample(range(1000, 10000), len(_PLACES))
    codes = dict(zip(_PLACES, map(str, numbers), strict=True))
    text = document.text
    for depth, place in reversed(_PLACES.items()):
        at = int(depth * len(document.text))
        at = max(text.rfind("\n", max(at - 200, 0), at), 0) or at  # Between lines, if one is near.
        text = f"{text[:at]}\n\nThe secret code of the {place} is {codes[depth]}.\n\n{text[at:]}"
    planted = [Document(document.name, text)]
    needles = [
        Needle(
            depth,
            codes[depth],
            build_prompt(tokenizer, planted, f"What is the secret code of the {place}?"),
        )
        for depth, place in _PLACES.items()
    ]
    first = needles[0].prompt
    return first[: min(common_prefix(first, needle.prompt) for needle in needles)], needles


def fitted(
    document: Document,
    tokenizer: Tokenizer,
    context_length: int | None,
    max_tokens: int | None = None,
) -> tuple[Document, str | None]:
    """Cuts a text so that the needles and their answers fit. Returns as `shortened` does."""
    if context_length is not None:
        frame = max(len(n.prompt) for n in plant(tokenizer, Document(document.name, "."))[1])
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
