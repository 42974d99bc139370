"""Cuts a text into pieces that are short enough to quote."""

import re
from collections.abc import Iterator

_ENDS = re.compile(r"(?<=[.!?])[\"')\]]*\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n")


def sentences(text: str, longest: int) -> Iterator[tuple[int, int]]:
    """Without the space around them. Long ones, as in code or tables, are cut at lines or words."""
    start = 0
    for stop in [*(end.end() for end in _ENDS.finditer(text)), len(text)]:
        while start < stop:
            end = stop
            if stop - start > longest:
                cuts = (text.rfind(gap, start, start + longest) + 1 for gap in "\n ")
                end = next(filter(None, cuts), start + longest)
            if body := text[start:end].strip():
                first = text.index(body, start)
                yield first, first + len(body)
            start = end
