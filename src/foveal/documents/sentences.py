"""Cuts a text into pieces that are short enough to quote."""

import re
from collections.abc import Iterator

_ABBREVIATIONS = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\b(?:Mrs|Fig|e\.g|i\.e)\.)"
_ENDS = re.compile(rf"(?<=[.!?]){_ABBREVIATIONS}[\"')\]]*\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n")
_ITEM_NUMBER = re.compile(r"\s*\d{1,3}\.[ \t]+(?=\S)")


def sentences(text: str, longest: int) -> Iterator[tuple[int, int]]:
    """Without the space around them. Long ones, as in code or tables, are cut at lines or words."""
    start = 0
    for stop in [*(end.end() for end in _ENDS.finditer(text)), len(text)]:
        if (number := _ITEM_NUMBER.match(text, start)) and number.end() == stop:
            continue
        while start < stop:
            end = stop
            if stop - start > longest:
                cuts = (text.rfind(gap, start, start + longest) + 1 for gap in "\n ")
                end = next(filter(None, cuts), start + longest)
            if body := text[start:end].strip():
                first = text.index(body, start)
                yield first, first + len(body)
            start = end
