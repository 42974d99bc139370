"""Pieces of the messages that people read."""

from collections.abc import Iterable, Sequence

_LISTED = 5


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def shortened(text: str, length: int) -> str:
    """On one line."""
    text = " ".join(text.split())
    return text if len(text) <= length else text[: length - 3] + "..."


def suggestion(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), 1)
    return f"did you mean {near[0]}?" if near else None


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
