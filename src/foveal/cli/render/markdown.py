"""Turns streamed Markdown into rows of a terminal.

A row is final, or live: drawn for now, since later text may change it. Only a few rows are ever
live, so each piece costs the same however long the answer, and final rows scroll as usual. The
final rows do not depend on how the text was cut into pieces.
"""

import re
from dataclasses import dataclass, replace

from foveal.cli.render.code import FENCE, Code
from foveal.cli.render.inline import inline
from foveal.cli.render.styled import BOLD, DIM, PLAIN, UNDERLINE, Style, Styled, styled, wrap
from foveal.cli.render.table import Table, is_row, starts_table

_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_OPENING = re.compile(
    r"(?P<quotes>(?:> )*)"
    r"(?: {0,3}(?P<heading>#{1,6}) +|(?P<indent> *)(?P<item>(?:[-*+]|\d{1,9}[.)]) +)?)"
)
_LIVE_ROWS, _LIVE_CHARACTERS = 4, 400  # Of one line. Emphasis may be half as long.
_RULE_WIDTH = 40


@dataclass(frozen=True)
class _Line:
    """What is settled of a line, besides its final rows."""

    row: Styled  # The start of its next row.
    indent: Styled
    style: Style = PLAIN


class Markdown:
    def __init__(self, width: int, height: int, colour: bool) -> None:
        self._width, self._height, self._colour = width, height, colour
        self._limit = min(_LIVE_ROWS * width, _LIVE_CHARACTERS)
        self._tail = ""  # The part of the current line that is not settled.
        self._line: _Line | None = None  # None until some of it is.
        self._code: Code | None = None
        self._header: str | None = None  # The line before, if it may begin a table.
        self._table: Table | None = None

    def feed(self, text: str) -> list[Styled]:
        """Returns the rows that are now final."""
        rows = []
        for number, part in enumerate(text.split("\n")):
            if number:
                rows += self._end_line()
            for start in range(0, len(part), self._limit):
                self._tail += part[start : start + self._limit]
                while len(self._tail) > self._limit:
                    rows += self._settle()
        return rows

    def close(self) -> list[Styled]:
        """Returns the rest of the rows."""
        return (self._end_line() if self._tail else []) + self._end_table()

    def live(self) -> list[Styled]:
        """The rows after the final ones. The last is the one being written."""
        return self._held() + self._rows(*self._opened(self._tail))

    def _end_line(self) -> list[Styled]:
        source, self._tail = self._tail, ""
        if self._line is not None:
            line, self._line = self._line, None
            return self._rows(line, source)
        if self._code is not None:
            if not self._code.is_closed_by(source):
                return [self._code.line(source)]  # Not wrapped, so that it copies whole.
            self._code = None
            return self._rule("")
        if is_row(source):
            return self._table_row(source)
        rows = self._end_table()
        if fence := FENCE.fullmatch(source):
            self._code = Code(fence["marker"], fence["info"], self._colour)
            return rows + self._rule(fence["info"])
        if _RULE.fullmatch(source):
            return rows + self._rule("")
        return rows + self._rows(*self._opened(source))

    def _settle(self) -> list[Styled]:
        """Settles the start of a long line, up to a place that is outside all markup."""
        rows = self._end_table()
        line, source = self._opened(self._tail[: self._limit])
        places = range(len(source) // 2, 0, -1)
        between_words = [place for place in places if source[place - 1] == " "] or places
        whole = self._styled(line, source)
        safe = (
            place
            for place in between_words
            if self._styled(line, source[:place]) + self._styled(line, source[place:]) == whole
        )
        cut = next(safe, len(source) // 2)
        *final, row = self._rows(line, source[:cut], is_settling=True)
        self._line, self._tail = replace(line, row=row), source[cut:] + self._tail[self._limit :]
        return rows + final

    def _opened(self, source: str) -> tuple[_Line, str]:
        """The current line, and `source` without the marks that open it."""
        if self._line is not None or self._code is not None:
            return self._line or _Line([], []), source
        opening = _OPENING.match(source)
        assert opening is not None
        if opening.end() > self._width // 2:  # It would leave no room for the text.
            return _Line([], []), source
        quotes, rest = styled(opening["quotes"].replace(">", "│"), DIM), source[opening.end() :]
        if heading := opening["heading"]:
            return _Line(quotes, quotes, BOLD + UNDERLINE if len(heading) < 3 else BOLD), rest
        marker = opening["indent"] + re.sub("[-*]", "•", opening["item"] or "")
        return _Line(quotes + styled(marker), quotes + styled(" " * len(marker))), rest

    def _styled(self, line: _Line, source: str) -> Styled:
        return styled(source) if self._code else inline(source, line.style, self._colour)

    def _rows(self, line: _Line, source: str, is_settling: bool = False) -> list[Styled]:
        text = line.row + self._styled(line, source)
        rows = wrap(text, self._width, line.indent)
        if is_settling and text and text[-1][0] == " " and rows[-1][-1][0] != " ":
            rows[-1].append(text[-1])  # A full row lost the space that ends its last word.
        return rows

    def _rule(self, label: str) -> list[Styled]:
        text = f"── {label} " if label else ""
        return wrap(styled(text.ljust(min(self._width, _RULE_WIDTH), "─"), DIM), self._width)

    def _table_row(self, source: str) -> list[Styled]:
        if self._table is not None:
            return self._table.add(source)
        header, self._header = self._header, None
        if header is not None and starts_table(header, source, self._width):
            self._table = Table(header, source, self._width, self._height // 2, self._colour)
            return []
        self._header = source
        return [] if header is None else self._rows(_Line([], []), header)

    def _held(self) -> list[Styled]:
        if self._header is not None:
            return self._rows(_Line([], []), self._header)
        return [] if self._table is None else self._table.live

    def _end_table(self) -> list[Styled]:
        rows, self._header, self._table = self._held(), None, None
        return rows
