"""A stretch of a document, and where a reader finds it."""

from bisect import bisect_right
from dataclasses import dataclass

from foveal.documents.document import Document


@dataclass(frozen=True)
class Excerpt:
    """`document.text[start:stop]`. White space at its ends counts towards no page or line."""

    document: Document
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.document.text[self.start : self.stop]

    @property
    def page(self) -> int | None:
        """The number of its first page, or None if the document has no pages."""
        return self._page_at(self._ends()[0])

    @property
    def last_page(self) -> int | None:
        return self._page_at(self._ends()[1])

    @property
    def lines(self) -> tuple[int, int] | None:
        """Its first and last line as an editor numbers them, or None in a converted file."""
        if self.document.pages or not self.document.has_lines:
            return None
        first, last = self._ends()
        line = self.document.text.count("\n", 0, first) + 1
        return line, line + self.document.text.count("\n", first, last)

    @property
    def place(self) -> str:
        """Such as "report.pdf, page 3" or "a.py, lines 10-24"."""
        first, last = self.page, self.last_page
        return place_of(self.document.name, (first, last) if first and last else None, self.lines)

    def _ends(self) -> tuple[int, int]:
        """The offsets of its first and last visible character."""
        text = self.text
        if not text.strip():
            return self.start, self.start
        return self.start + len(text) - len(text.lstrip()), self.start + len(text.rstrip()) - 1

    def _page_at(self, offset: int) -> int | None:
        if not (pages := self.document.pages):
            return None
        return pages[max(bisect_right(pages, offset, key=lambda page: page.start) - 1, 0)].number


def place_of(name: str, pages: tuple[int, int] | None, lines: tuple[int, int] | None) -> str:
    if (ends := pages or lines) is None:
        return name
    unit, (first, last) = "page" if pages else "line", ends
    return f"{name}, {unit} {first}" if first == last else f"{name}, {unit}s {first}-{last}"


def section(excerpt: Excerpt) -> str:
    """An excerpt as a prompt holds it."""
    return f"Document: {excerpt.place}\n\n{excerpt.text}"
