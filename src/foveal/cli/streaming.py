"""An answer as it is written: its text on stdout, and the reasoning before it on stderr."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from foveal.cli.console import dimmed, is_styled, printable, write

if TYPE_CHECKING:
    from foveal.cli.render.screen import Screen

_THINKING = "Thinking..."
_ERASE_ROW = "\r\x1b[K"


class AnswerStream:
    """Only a terminal gets Markdown drawn. A pipe or a file gets the exact text."""

    def __init__(self, markdown: bool, thoughts: bool) -> None:
        self._shows_thoughts = thoughts
        self._after_thoughts = ""  # What ends their display, if it is open.
        self._has_text = False
        self._screen: Screen | None = None
        if markdown and is_styled(sys.stdout) and sys.stdout.encoding.lower() == "utf-8":
            from foveal.cli.render import screen

            self._screen = screen.Screen(sys.stdout)

    def text(self, text: str) -> None:
        self._end_thoughts()
        self._has_text = True
        if self._screen is not None:
            self._screen.feed(text)
        else:
            write(printable(text) if sys.stdout.isatty() else text, sys.stdout)

    def reasoning(self, text: str) -> None:
        if self._has_text and self._screen is not None:  # It cannot redraw around other text.
            self._screen.close()
        if self._shows_thoughts:
            self._after_thoughts = "\n\n"
            write(dimmed(printable(text)) if sys.stderr.isatty() else text, sys.stderr)
        elif not self._after_thoughts and not self._has_text and is_styled(sys.stderr):
            self._after_thoughts = _ERASE_ROW
            write(dimmed(_THINKING), sys.stderr)

    def close(self, is_answered: bool) -> None:
        """Ends the last line. A turn that failed before any text leaves stdout empty."""
        self._end_thoughts()
        if self._screen is not None:
            self._screen.close()
        elif is_answered or self._has_text:
            write("\n", sys.stdout)

    def _end_thoughts(self) -> None:
        if self._after_thoughts:
            write(self._after_thoughts, sys.stderr)
            self._after_thoughts = ""


def show_turns(turns: Iterable[tuple[str, str]], markdown: bool) -> None:
    """Each question as a quotation, and its answer."""
    for question, answer in turns:
        for text in ("\n".join(f"> {line}" for line in question.split("\n")), answer):
            stream = AnswerStream(markdown, thoughts=False)
            stream.text(text)
            stream.close(is_answered=True)
            write("\n", sys.stdout)
