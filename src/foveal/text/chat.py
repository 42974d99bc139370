"""Turns messages into tokens, such that no message can spell a control token."""

import os
import re
from collections.abc import Sequence

from foveal.errors import FovealError
from foveal.text.template import Ending, render
from foveal.text.tokenizer import Offsets, Tokenizer
from foveal.text.turns import Message


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    closed: bool = False,
    continued: bool = False,
    thinking: bool | None = None,
) -> list[int]:
    """The chat template around the messages, ready for the next answer.

    closed: stop after the last message, and begin no answer
    continued: leave the last message open, for the model to go on with
    thinking: whether a model that can think first does so; None leaves that to its template
    """
    ending: Ending = "open" if continued else "closed" if closed else "answer"
    first, *others = _pieces(tokenizer, messages, ending, thinking)
    if tokenizer.chat_template:
        ids = tokenizer.encode(first)
    else:  # No template has written the start token.
        ids = tokenizer.encode_in_full(first, add_special=True).ids
    for piece in others:
        ids += _encode_later_piece(tokenizer, piece)[0]
    return ids


def encode_raw(tokenizer: Tokenizer, text: str) -> list[int]:
    """A prompt with no template. It gets the tokenizer's start token, unless it has its own."""
    ids, added, _ = tokenizer.encode_in_full(text, add_special=True)
    return ids[added:] if ids[:added] == ids[added : 2 * added] else ids


def locate_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], *, thinking: bool | None = None
) -> tuple[str, Offsets]:
    """The text that `encode_chat` encodes, and each token's range of characters in it."""
    text, *others = _pieces(tokenizer, messages, "answer", thinking)
    offsets = tokenizer.encode_in_full(text, add_special=not tokenizer.chat_template).offsets
    if offsets is None:
        raise FovealError("this model's tokenizer cannot tell where its tokens are in a text")
    for piece in others:
        _, within_piece = _encode_later_piece(tokenizer, piece)
        offsets += [(len(text) + a, len(text) + b) for a, b in within_piece]
        text += piece
    return text, offsets


def control_pattern(tokenizer: Tokenizer, markup: bool) -> re.Pattern[str]:
    """Matches the first character of each special token.

    With `markup`, it also matches the other added tokens that the template holds, such as <think>.
    """
    template = tokenizer.chat_template if markup else None
    controls = [
        text
        for text, is_special in tokenizer.added_tokens.values()
        if is_special or (template and text.strip() and template.mentions(text))
    ]
    spellings = "|".join(re.escape(text) for text in controls if len(text) > 1) or "(?!)"
    return re.compile(f"(?={spellings}).", re.DOTALL)


def _pieces(
    tokenizer: Tokenizer, messages: Sequence[Message], ending: Ending, thinking: bool | None
) -> list[str]:
    """The prompt's text, cut inside anything in a message that spells a control token."""
    cut = os.urandom(16).hex()
    # An answer keeps the markup that the template itself looks for.
    in_answers, in_others = control_pattern(tokenizer, False), control_pattern(tokenizer, True)
    marked = [
        (role, (in_answers if role == "assistant" else in_others).sub(rf"\g<0>{cut}", text))
        for role, text in messages
    ]
    template = tokenizer.chat_template
    if template and thinking is not None:
        template = template.with_thinking(thinking)
    return render(template, marked, ending).split(cut)


def _encode_later_piece(tokenizer: Tokenizer, piece: str) -> tuple[list[int], Offsets]:
    """The ids and offsets of a piece that continues a text. Some back ends give no offsets."""
    # SentencePiece would put a space before the piece, so a line end goes first and is dropped.
    lead = tokenizer.encode("\n")
    ids, _, offsets = tokenizer.encode_in_full(f"\n{piece}")
    if lead and ids[: len(lead)] == lead:
        return ids[len(lead) :], [(a - 1, b - 1) for a, b in (offsets or [])[len(lead) :]]
    ids, _, offsets = tokenizer.encode_in_full(piece)  # The line end merged with the piece.
    return ids, offsets or []
