"""Facts planted in a text, and questions that only a model that finds them can answer."""

import random
from dataclasses import dataclass

from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from foveal.engine.documents import Document
from foveal.engine.prompt import build_prompt
from foveal.engine.reading import common_prefix, continue_from
from foveal.hf.rewind import restored

ANSWER_TOKENS = 24
_PLACES = {0.1: "harbour", 0.3: "library", 0.5: "orchard", 0.7: "tower", 0.9: "bakery"}


@dataclass(frozen=True)
class Needle:
    depth: float
    code: str
    prompt: list[int]


def plant(tokenizer: PreTrainedTokenizerBase, document: Document) -> tuple[list[int], list[Needle]]:
    """Returns the tokens that all the needles' prompts begin with, and the needles."""
    codes = dict(
        zip(
            _PLACES,
            map(str, random.Random(0).sample(range(1000, 10000), len(_PLACES))),
            strict=True,
        )
    )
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


def is_found(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, cache: DynamicCache, needle: Needle
) -> bool:
    """`cache` holds the shared tokens, and is left so."""
    with restored(cache):
        new = continue_from(
            model, needle.prompt, cache, max_new_tokens=ANSWER_TOKENS, do_sample=False
        )
    return needle.code in tokenizer.decode(new)
