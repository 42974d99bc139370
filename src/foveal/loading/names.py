"""The recommended models, and their short names. docs/choosing.md has their scores."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Recommended:
    short_name: str  # With no slash or colon, which would make it a Hub's or Ollama's name.
    name: str
    parameters: float

    @property
    def download_bytes(self) -> int:
        return int(2 * self.parameters)  # All are published in 16 bits.


# From the best score.
RECOMMENDED = (
    Recommended("granite3.3-2b", "ibm-granite/granite-3.3-2b-instruct", 2.534e9),
    Recommended("smollm3-3b", "HuggingFaceTB/SmolLM3-3B", 3.075e9),
    Recommended("granite3.1-1b", "ibm-granite/granite-3.1-1b-a400m-instruct", 1.335e9),
    Recommended("smollm2-1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.711e9),
    Recommended("olmo2-1b", "allenai/OLMo-2-0425-1B-Instruct", 1.485e9),
    Recommended("granite4-350m", "ibm-granite/granite-4.0-350m", 0.352e9),
    Recommended("smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct", 0.362e9),
    Recommended("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
)


def full_name(name: str) -> str:
    """Spells out a short name, unless a path or a model in the Hub's cache has that very name."""
    for model in RECOMMENDED:
        if name.lower() == model.short_name:
            from foveal.loading.source import Source  # Its import reads the Hub's variables.

            is_taken = os.path.exists(name) or Source.of(name).folder()  # noqa: PTH110
            return name if is_taken else model.name
    return name


def short_name(name: str) -> str | None:
    return next((model.short_name for model in RECOMMENDED if model.name == name), None)


def suggestion(name: str) -> str:
    """The end of a message about a name that leads nowhere. Empty if no short name is like it."""
    from difflib import get_close_matches

    like = get_close_matches(name.lower(), [model.short_name for model in RECOMMENDED], n=1)
    return f"; did you mean {like[0]}?" if like else ""
