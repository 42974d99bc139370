"""Text whose styles are kept beside it, so that nothing in it can be taken for markup."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

Style = tuple[int, ...]  # The parameters of an SGR control sequence.
Styled = list[tuple[str, Style]]  # Each character, with its style.

PLAIN: Style = ()
BOLD, DIM, ITALIC, UNDERLINE = (1,), (2,), (3,), (4,)
GREEN, YELLOW, BLUE, MAGENTA, CYAN = (32,), (33,), (34,), (35,), (36,)
_TAB = 4


def styled(text: str, style: Style = PLAIN) -> Styled:
    return [(character, style) for character in text]


def in_style(text: str, style: Style) -> str:
    return f"\x1b[{';'.join(map(str, style))}m{text}\x1b[0m" if style else text


def painted(text: Styled) -> str:
    runs = groupby(text, itemgetter(1))
    return "".join(in_style("".join(map(itemgetter(0), run)), style) for style, run in runs)


def width_of(text: Styled) -> int:
    """In the terminal's columns."""
    return sum(_columns(character) for character, _ in text)


def wrap(text: Styled, width: int, indent: Sequence[tuple[str, Style]] = ()) -> list[Styled]:
    """Breaks a line into rows, between words where it can. Later rows begin with `indent`."""
    rows: list[Styled] = [[]]
    used, word_start = 0, 0
    for character, style in text:
        for cell in styled(" " * _TAB, style) if character == "\t" else [(character, style)]:
            row, is_space, columns = rows[-1], cell[0] == " ", _columns(cell[0])
            if used + columns <= width:
                row.append(cell)
                used += columns
            elif not is_space:
                word = row[word_start:]
                if word_start > len(indent) and width_of([*indent, *word, cell]) <= width:
                    del row[word_start:]
                else:
                    word = []
                rows.append([*indent, *word, cell])
                used, word_start = width_of(rows[-1]), 0
            if is_space:
                word_start = len(row)
    return rows


def _columns(character: str) -> int:
    if character.isascii():
        return 1
    from rich.cells import cell_len  # Here, since most answers need no rich at all.

    # This selector makes the symbol before it a wide emoji.
    return 1 if character == "\N{VARIATION SELECTOR-16}" else cell_len(character)
