"""Keeps text that spells a control token from becoming one, by encoding it in two pieces."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from foveal.text.tokenizer import Offsets, Tokenizer


def control_pattern(
    tokenizer: Tokenizer, markup: bool, markers: Collection[str] = ()
) -> re.Pattern[str]:
    """Matches the first character of each special token, and of each token among the `markers`.

    With `markup`, it also matches the other added tokens that the template holds, such as <think>.
    """
    template = tokenizer.chat_template if markup else None
    controls = [
        text
        for text, is_special in tokenizer.added_tokens.values()
        if len(text) > 1
        and (
            is_special or text in markers or (template and text.strip() and template.mentions(text))
        )
    ]
    if not controls:
        return re.compile("(?!)")
    # A search skips quickly to the characters of a leading class.
    firsts = re.escape("".join(sorted({text[0] for text in controls})))
    return re.compile(f"[{firsts}](?<=(?={'|'.join(map(re.escape, controls))}).)", re.DOTALL)


class Cuts:
    """Puts a mark inside each control token's spelling, and later cuts a prompt at those marks."""

    def __init__(self) -> None:
        self._mark = f"{secrets.randbits(128):039}"  # No filter of a template changes digits.

    def protect(self, value: Any, controls: re.Pattern[str]) -> Any:
        """Marks a text, or every text in a JSON value."""
        if isinstance(value, str):
            return controls.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, Mapping):
            return {self.protect(k, controls): self.protect(v, controls) for k, v in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.protect(item, controls) for item in value]
        return value

    def split(self, text: str) -> list[str]:
        return text.split(self._mark)


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[str]) -> list[int]:
    """The tokens of a whole prompt."""
    first, *others = pieces
    if tokenizer.chat_template:
        ids = tokenizer.encode(first)
    else:  # No template has written the start token.
        ids = tokenizer.encode_in_full(first, add_special=True).ids
    for piece in others:
        ids += encode_later_piece(tokenizer, piece)[0]
    return ids


class Located(NamedTuple):
    ids: list[int]
    text: str
    offsets: Offsets | None  # In `text`. None if the tokenizer's back end cannot tell.


def locate_pieces(tokenizer: Tokenizer, pieces: Sequence[str]) -> Located:
    """`encode_pieces`, and where each token lies, which takes a little longer."""
    first, *others = pieces
    ids, _, offsets = tokenizer.encode_in_full(first, add_special=not tokenizer.chat_template)
    start = len(first)
    for piece in others:
        later_ids, within = encode_later_piece(tokenizer, piece)
        ids += later_ids
        if offsets is not None:
            offsets += [(start + a, start + b) for a, b in within]
        start += len(piece)
    return Located(ids, "".join(pieces), offsets)


def encode_later_piece(tokenizer: Tokenizer, piece: str) -> tuple[list[int], Offsets]:
    """The ids and offsets of a piece that continues a text. Some back ends give no offsets."""
    # SentencePiece would put a space before the piece, so a line end goes first and is dropped.
    lead = tokenizer.encode("\n")
    ids, _, offsets = tokenizer.encode_in_full(f"\n{piece}")
    if lead and ids[: len(lead)] == lead:
        return ids[len(lead) :], [(a - 1, b - 1) for a, b in (offsets or [])[len(lead) :]]
    ids, _, offsets = tokenizer.encode_in_full(piece)  # The line end merged with the piece.
    return ids, offsets or []
