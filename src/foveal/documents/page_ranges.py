"""The pages that a user asks for, such as "3-7,10" or "report.pdf:12-"."""

import re
import sys
from collections.abc import Sequence
from pathlib import PurePath

from foveal.documents.document import Document, paged
from foveal.errors import FovealError

_RANGE = re.compile(r" *([0-9]{1,9})(?: *([-\u2013]) *([0-9]{1,9})?)? *")


class PageRanges:
    def __init__(self, pages: str | Sequence[str] | None) -> None:
        self._ranges: dict[str, list[range]] = {}  # By file. Those under "" are for all the rest.
        for text in [pages] if isinstance(pages, str | int) else pages or ():
            if not isinstance(text, str):
                raise TypeError(f"pages takes strings such as '3-7', not {type(text).__name__}")
            name, _, numbers = text.rpartition(":")
            ranges = [_range(part, text) for part in numbers.split(",")]
            self._ranges.setdefault(name, []).extend(ranges)

    def apply(self, documents: list[Document]) -> list[Document]:
        """Pages keep their numbers. A document without pages stays whole."""
        if not self._ranges:
            return documents
        own = dict[int, list[range]]()
        for name in filter(None, self._ranges):
            index = _find(name, documents)
            own.setdefault(index, []).extend(self._ranges[name])
        rest = [at for at, document in enumerate(documents) if document.pages and at not in own]
        if "" in self._ranges and not rest:
            raise FovealError("a page range needs a file with pages, such as a PDF or slides")
        ranges = own | dict.fromkeys(rest if "" in self._ranges else (), self._ranges.get("", []))
        cut = {at: _only(documents[at], ranges[at]) for at in ranges}
        # A range for all files may lie beyond the shorter ones, but not beyond them all.
        for group in [[at] for at in own] + [rest] * ("" in self._ranges):
            if not any(cut[at].pages for at in group):
                longest = max((documents[at] for at in group), key=lambda x: x.pages[-1].number)
                raise FovealError(
                    f"the page range holds no text of {longest.name}, whose last page with text "
                    f"is {longest.pages[-1].number}"
                )
        return [cut.get(at, x) for at, x in enumerate(documents) if at not in cut or cut[at].pages]


def ranges_for(pages: str | Sequence[str], documents: Sequence[Document]) -> list[str]:
    """Those that still have a file among these documents."""
    texts = [pages] if isinstance(pages, str) else pages
    names = [text.rpartition(":")[0] for text in texts]
    own = {name: _named(name, documents) for name in names if name}
    taken = {at for found in own.values() for at in found}
    own[""] = [at for at, document in enumerate(documents) if document.pages and at not in taken]
    return [text for text, name in zip(texts, names, strict=True) if own[name]]


def _range(part: str, whole: str) -> range:
    if match := _RANGE.fullmatch(part):
        first, dash, last = match.groups()
        numbers = range(int(first), int(last or first) + 1 if last or not dash else sys.maxsize)
        if numbers and numbers.start:
            return numbers
    raise FovealError(
        f"pages takes numbers from 1 and rising ranges, as in 3-7,10,12- or report.pdf:3-7, "
        f"not {whole!r}"
    )


def _named(name: str, documents: Sequence[Document]) -> list[int]:
    """The documents with this name, or else those whose names end as this path does."""
    parts = PurePath(name).parts

    def ends_alike(document: Document) -> bool:
        pairs = zip(reversed(parts), reversed(document.name.split("/")), strict=False)
        return all(a == b for a, b in pairs)

    found = [at for at, document in enumerate(documents) if document.name == name]
    return found or [at for at, document in enumerate(documents) if ends_alike(document)]


def _find(name: str, documents: list[Document]) -> int:
    if not (found := _named(name, documents)):
        raise FovealError(f"a page range names {name}, which is not among the documents")
    if len(found) > 1:
        names = " and ".join(documents[at].name for at in found[:2])
        raise FovealError(f"a page range names {name}, which could be both {names}")
    if not documents[found[0]].pages:
        raise FovealError(f"{name} has no pages; PDF files and slides do")
    return found[0]


def _only(document: Document, ranges: list[range]) -> Document:
    texts = [""] * document.pages[-1].number
    for page in document.pages:
        if any(page.number in numbers for numbers in ranges):
            texts[page.number - 1] = document.text[page.start : page.stop]
    return paged(document.name, texts)
