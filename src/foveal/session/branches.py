"""Where later prompts are likely to part from one. A cache that forgets must stop there."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from foveal.engine.tokens import CHUNK_TOKENS, common_prefix
from foveal.loading.opened import OpenedModel
from foveal.text.chat import locate_chat
from foveal.text.messages import Chat


def opening_tokens(model: OpenedModel, opening: Chat) -> list[int]:
    """The tokens that come before a chat's first question, whatever that is."""
    a, b = (model.chat_prompt(_asking(opening, question)).ids for question in "AB")
    return a[: common_prefix(a, b)]


def branch_points(model: OpenedModel, opening: Chat, sections: Sequence[str]) -> list[int]:
    """The lengths at which the opening's sections end, or else the one at which it does.

    Each costs a copy of the windows and states, so all but the last lie a chunk apart.
    """
    ends: list[int] = []
    with suppress(ValueError):  # No offsets, or a template that rewrites the text.
        ends = _ends(model, opening, sections) if sections else []
    *earlier, last = ends or [len(opening_tokens(model, opening))]
    kept = [0]
    for end in earlier:
        if end - kept[-1] >= CHUNK_TOKENS:
            kept.append(end)
    return [*kept[1:], last]


def _ends(model: OpenedModel, opening: Chat, sections: Sequence[str]) -> list[int]:
    """Each includes the blank line that precedes another document and a question alike."""
    text, offsets = locate_chat(model.tokenizer, opening)
    stops, ends, at = [stop for _, stop in offsets], [], 0
    for section in sections:
        at = text.index(f"{section}\n\n", at) + len(section) + 2
        ends.append(bisect_right(stops, at))
    return ends


def _asking(opening: Chat, question: str) -> Chat:
    *earlier, last = opening.messages
    return replace(opening, messages=[*earlier, replace(last, text=last.text + question)])
