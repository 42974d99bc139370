"""A named text, and how a prompt holds it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from foveal.errors import FovealError

_SURROGATES = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Page:
    """A page or slide, whose text is `text[start:stop]` of its document."""

    number: int  # Its place in the file, from 1.
    start: int
    stop: int


@dataclass(frozen=True)
class Document:
    """A text, and the name that the model sees it under."""

    name: str
    text: str
    pages: tuple[Page, ...] = field(default=(), compare=False, repr=False)  # Those that have text.
    has_lines: bool = field(default=True, compare=False, repr=False)  # Its lines are its file's.


def paged(name: str, texts: Sequence[str]) -> Document:
    """A document from the text of each page."""
    pages, start = [], 0
    for number, text in enumerate(texts, 1):
        if text:
            pages.append(Page(number, start, start + len(text)))
            start += len(text) + 2
    return Document(name, "\n\n".join(filter(None, texts)), tuple(pages), has_lines=False)


def section(document: Document) -> str:
    """A document as a prompt holds it."""
    return f"Document: {document.name}\n\n{document.text.strip()}"


def joined(documents: Sequence[Document]) -> Document:
    """One document that gives the same prompt as several."""
    first, *rest = documents
    text = "\n\n".join([first.text.rstrip(), *map(section, rest)]) if rest else first.text
    return Document(first.name, text)


def check_text(label: str, text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{label} must be a string, not {type(text).__name__}")
    if _SURROGATES.search(text):
        raise FovealError(f"{label} must be valid UTF-8")
