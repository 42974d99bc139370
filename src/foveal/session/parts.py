"""Divides documents into the parts that are read one by one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from foveal.documents.document import Document
from foveal.documents.excerpt import Excerpt, section
from foveal.progress import Step

Count = Callable[[str], int]
T = TypeVar("T")

_BREAKS = ("\n\n", "\n", ". ", " ")  # Where to cut a text, best first.


@dataclass(frozen=True)
class Part:
    excerpts: tuple[Excerpt, ...]
    tokens: int


def split(documents: Sequence[Document], count: Count, size: int) -> list[Part]:
    """Parts of at most `size` tokens, which no question changes.

    A long document has parts of its own, so that a change of the others leaves those stored.
    """
    divided, parts = [], []
    with Step("Dividing the documents", sum(len(x.text) for x in documents)) as step:
        for document in documents:
            divided.append(list(_pieces(Excerpt(document, 0, len(document.text)), count, size)))
            step.advance(len(document.text))
    for is_long, run in groupby(divided, key=lambda own: len(own) > 1):
        pieces = [piece for own in run for piece in own]
        sizes = [piece.tokens for piece in pieces]
        for group in packed(pieces, sizes, 0 if is_long else size):
            parts.append(Part(tuple(x.excerpts[0] for x in group), sum(x.tokens for x in group)))
    return parts


def packed(items: Sequence[T], sizes: Sequence[int], most: int, least: int = 1) -> list[list[T]]:
    """Runs of items whose sizes add up to at most `most`, or that are only `least` items long."""
    groups: list[list[T]] = []
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if not groups or (len(groups[-1]) >= least and total + size > most):
            groups.append([])
            total = 0
        groups[-1].append(item)
        total += size
    return groups


def _pieces(excerpt: Excerpt, count: Count, size: int) -> Iterator[Part]:
    """Parts of even length. Any that is denser than the rest is cut again."""
    tokens, length = count(section(excerpt)), excerpt.stop - excerpt.start
    if tokens <= size or length <= size // 8:  # The second, if its name alone is too long.
        yield Part((excerpt,), tokens)
        return
    number = math.ceil(tokens / (0.85 * size))  # The rest is play for cutting at a break.
    text, start, play = excerpt.document.text, excerpt.start, length // number // 8
    for piece in range(1, number + 1):
        stop = excerpt.start + piece * length // number
        if piece < number:
            breaks = ((text.rfind(mark, stop - play, stop), mark) for mark in _BREAKS)
            stop = next((at + len(mark) for at, mark in breaks if at >= 0), stop)
        if text[start:stop].strip():
            yield from _pieces(Excerpt(excerpt.document, start, stop), count, size)
        start = stop
