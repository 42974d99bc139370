"""Draws streamed Markdown on a terminal."""

import os
import shutil
from typing import TextIO

from foveal.cli.console import printable, write
from foveal.cli.render.markdown import Markdown
from foveal.cli.render.styled import Styled, painted

_NARROWEST = 10


class Screen:
    """One answer. The cursor must be at the start of a row, and is again after `close`."""

    def __init__(self, file: TextIO) -> None:
        columns, lines = shutil.get_terminal_size()
        self._file, self._height = file, max(lines - 1, 1)
        width = max(columns - 1, _NARROWEST)  # Terminals differ on what the last column does.
        self._markdown = Markdown(width, self._height, colour=not os.environ.get("NO_COLOR"))
        self._live: list[Styled] = [[]]  # As on the screen, with the cursor at their end.

    def feed(self, text: str) -> None:
        final = self._markdown.feed(printable(text))
        # The cursor cannot go back to a row that has scrolled away.
        self._draw(final, self._markdown.live()[-self._height :])

    def close(self) -> None:
        self._draw(self._markdown.close(), [[]])

    def _draw(self, final: list[Styled], live: list[Styled]) -> None:
        """Writes only what differs, which is mostly a few more characters."""
        old, new = self._live, final + live
        same, last = 0, min(len(old), len(new)) - 1
        while same < last and old[same] == new[same]:
            same += 1
        rows, moves = new[same:], ""
        if same == len(old) - 1 and rows[0][: len(old[same])] == old[same]:
            rows[0] = rows[0][len(old[same]) :]
        else:
            up = len(old) - 1 - same
            moves = "\r" + (f"\x1b[{up}A" if up else "") + "\x1b[J"
        self._live = live
        write(moves + "\n".join(map(painted, rows)), self._file)
