"""Splitting a document into passages, at the strongest break that is near their size."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foveal.documents.document import Document
from foveal.retrieval.outline import Heading, outline

# In bytes of UTF-8, which follow tokens across scripts better than characters do.
MAX_BYTES = 800
_MIN_SHARE = 0.3  # No passage is cut shorter than this share of the most.
_VISIBLE = re.compile(r"\S")
_PARAGRAPH = re.compile(r"\n[ \t\f]*\n(?=([ \t]*+)\S)")
# The weaker breaks: a sentence that ends its line, any sentence, a line, a word.
_BREAKS = [re.compile(x) for x in (r"[.!?;}。]\n", r"[.!?] |[。\uff01\uff1f]", r"\n", r"\s")]


class Passage(NamedTuple):
    start: int
    stop: int
    # Where the titles above it are, from the outermost. The stored index must hold no text of them.
    titles: Sequence[tuple[int, int]]

    def headings(self, text: str) -> str:
        return " > ".join(text[start:stop] for start, stop in self.titles)


def split(document: Document) -> list[Passage]:
    """Passages in order, which hold all but white space, once. None crosses a page."""
    text, headings = document.text, outline(document)
    starts = [heading.start for heading in headings]
    pages = [(page.start, page.stop) for page in document.pages] or [(0, len(text))]
    passages, trail, seen = [], list[Heading](), 0
    for page in pages:
        for start, stop in _spans(text, *page, headings, starts):
            for heading in headings[seen : (seen := bisect_right(starts, start))]:
                trail = [*(outer for outer in trail if outer.level < heading.level), heading]
            passages.append(Passage(start, stop, [x.title for x in trail[-4:]]))
    return passages


def _spans(
    text: str, start: int, end: int, headings: list[Heading], starts: list[int]
) -> Iterator[tuple[int, int]]:
    while visible := _VISIBLE.search(text, start, end):
        # A passage begins with its first line's indentation.
        start = max(start, text.rfind("\n", start, visible.start()) + 1, visible.start() - 80)
        size = len(text[start : start + MAX_BYTES].encode()[:MAX_BYTES].decode(errors="ignore"))
        low, high = max(start + int(size * _MIN_SHARE), visible.end()), start + size
        if high >= end:
            stop = end
        elif near := headings[bisect_left(starts, low) : bisect_right(starts, high)]:
            stop = min(reversed(near), key=lambda heading: heading.level).start
        else:
            stop = _break(text, low, max(low, min(high, end - (low - start))))
        yield start, start + len(text[start:stop].rstrip())
        start = stop


def _break(text: str, low: int, high: int) -> int:
    """The last of the strongest breaks. Of paragraphs, the least indented is the strongest."""
    if paragraphs := list(_PARAGRAPH.finditer(text, low, high)):
        return min(reversed(paragraphs), key=lambda match: len(match[1])).end()
    for pattern in _BREAKS:
        if matches := list(pattern.finditer(text, low, high)):
            return matches[-1].end()
    return high
