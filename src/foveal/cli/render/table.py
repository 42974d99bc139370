"""A table whose columns grow with its rows, until those rows have to scroll."""

import re
from itertools import zip_longest

from foveal.cli.render.inline import inline
from foveal.cli.render.styled import BOLD, DIM, PLAIN, Style, Styled, styled, width_of, wrap

_DELIMITER = re.compile(r":?-+:?")
_BORDER = re.compile(r"`[^`]*`|\\\||(\|)")  # Not in code, nor after a backslash.
_GAP = 2
_NARROWEST = 4  # With less for each column, the table is left as written.


def is_row(line: str) -> bool:
    return line.lstrip().startswith("|")


def starts_table(header: str, line: str, width: int) -> bool:
    cells = _cells(line)
    fits = 0 < len(cells) * (_NARROWEST + _GAP) <= width
    return fits and len(cells) == len(_cells(header)) and all(map(_DELIMITER.fullmatch, cells))


class Table:
    """`live` holds the rows that a later line may still change, at most `height` of them."""

    def __init__(self, header: str, delimiter: str, width: int, height: int, colour: bool) -> None:
        self._width, self._height, self._colour = width, height, colour
        self._is_right = [cell.endswith("-:") and cell[0] != ":" for cell in _cells(delimiter)]
        self._held = [self._parse(header, BOLD)]
        self._fixed: list[int] | None = None
        self.live = self._draw_held(self._fit(spare=0))

    def add(self, line: str) -> list[Styled]:
        """Returns the rows that are now final."""
        cells = self._parse(line, PLAIN)
        if self._fixed is not None:
            return self._draw(cells, self._fixed)
        self._held.append(cells)
        self.live = self._draw_held(self._fit(spare=0))
        if len(self.live) <= self._height:
            return []
        self._fixed, self.live = self._fit(spare=4), []  # Later cells may be longer.
        return self._draw_held(self._fixed)

    def _parse(self, line: str, style: Style) -> list[Styled]:
        cells, last = _cells(line), len(self._is_right) - 1
        cells = [*cells[:last], " | ".join(cells[last:])]  # Markdown would drop surplus cells.
        cells += [""] * (last + 1 - len(cells))
        return [inline(cell.expandtabs(1), style, self._colour) for cell in cells]

    def _fit(self, spare: int) -> list[int]:
        """Each column's width. If they do not fit, the widest give way."""
        columns = zip(*self._held, strict=True)
        widths = [max(2, *map(width_of, column)) + spare for column in columns]
        while sum(widths) + _GAP * (len(widths) - 1) > self._width:
            widths[widths.index(max(widths))] -= 1
        return widths

    def _draw_held(self, widths: list[int]) -> list[Styled]:
        header, *body = (self._draw(cells, widths) for cells in self._held)
        rule = styled((" " * _GAP).join("─" * width for width in widths), DIM)
        return [*header, rule, *(row for rows in body for row in rows)]

    def _draw(self, cells: list[Styled], widths: list[int]) -> list[Styled]:
        rows = []
        for parts in zip_longest(*map(wrap, cells, widths), fillvalue=styled("")):
            row: Styled = []
            for part, width, is_right in zip(parts, widths, self._is_right, strict=True):
                padding = styled(" " * (width - width_of(part)))
                row += (padding + part if is_right else part + padding) + styled(" " * _GAP)
            rows.append(row[:-_GAP])
        return rows


def _cells(line: str) -> list[str]:
    line = line.strip().removeprefix("|")
    borders = [match.start() for match in _BORDER.finditer(line) if match[1]]
    cells = [line[a + 1 : b] for a, b in zip([-1, *borders], [*borders, len(line)], strict=True)]
    return [cell.strip().replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]
