"""A fenced block of code, coloured a line at a time."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from foveal.cli.render.styled import BLUE, DIM, GREEN, MAGENTA, PLAIN, YELLOW, Styled, styled

if TYPE_CHECKING:
    from pygments.lexer import Lexer

FENCE = re.compile(r"\s*(?P<marker>`{3,}(?!.*`)|~{3,})\s*(?P<info>.*)")
_CONTEXT_CHARACTERS = 2000  # Of an open string or comment. It is lexed again for each line.
# The terminal's own colours, which suit light and dark backgrounds alike.
_STYLES = {"Comment": DIM, "Keyword": MAGENTA, "String": GREEN, "Number": YELLOW, "Function": BLUE}


class Code:
    def __init__(self, marker: str, info: str, colour: bool) -> None:
        self._marker, self._language = marker, info.partition(" ")[0] if colour else ""
        self._context = ""  # The lines since the last that ended outside strings and comments.

    def is_closed_by(self, line: str) -> bool:
        return line.strip().startswith(self._marker) and not line.strip().strip(self._marker[0])

    def line(self, line: str) -> Styled:
        if self._lexer is None:
            return styled(line)
        source = f"{self._context}{line}\n"
        text: Styled = []
        is_open = False
        for _, kind, value in self._lexer.get_tokens_unprocessed(source):
            text += styled(value, next((_STYLES[k] for k in kind if k in _STYLES), PLAIN))
            is_open = "String" in tuple(kind) or "Multiline" in tuple(kind)
        text = text[len(self._context) : -1]
        self._context = source if is_open and len(source) < _CONTEXT_CHARACTERS else ""
        # Some lexers drop or rewrite text that they do not expect.
        return text if "".join(character for character, _ in text) == line else styled(line)

    @cached_property
    def _lexer(self) -> "Lexer | None":
        if not self._language:
            return None
        from pygments.lexers import get_lexer_by_name
        from pygments.util import ClassNotFound

        try:
            return get_lexer_by_name(self._language)
        except ClassNotFound:
            return None
