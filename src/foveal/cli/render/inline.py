"""Emphasis and code within a line.

Tags, entities, links, backslashes and underscores stay as written. In answers about code and
formulae, treating them as markup would lose text: `List<T>`, `__init__`, `\\(x\\)`, `table[i](x)`.
"""

import re
from functools import cache
from typing import TYPE_CHECKING

from foveal.cli.render.styled import BOLD, CYAN, ITALIC, Style, Styled, styled

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_OPERAND = re.compile(r"[A-Za-z0-9)\]/.]")


def inline(source: str, style: Style, colour: bool) -> Styled:
    if "*" not in source and "`" not in source:
        return styled(source, style)
    text: Styled = []
    starts = []  # Of each emphasis that is open.
    for token in _parser().parseInline(source)[0].children or ():
        marker = styled(token.markup, style)
        if token.nesting > 0:
            starts.append(len(text))
        elif token.nesting < 0:
            start = starts.pop()
            if _is_notation(token.markup, text, start):
                text[start:] = marker + text[start:] + marker
            else:
                emphasis = BOLD if token.tag == "strong" else ITALIC
                text[start:] = [(character, own + emphasis) for character, own in text[start:]]
        elif token.type != "code_inline":
            text += styled(token.content, style)
        elif colour:
            text += styled(token.content, style + CYAN)
        else:
            text += marker + styled(token.content, style) + marker
    return text


def _is_notation(marker: str, text: Styled, start: int) -> bool:
    """Whether the markers around `text[start:]` are text, as in __init__, 2*3*4 or *.c in src/*."""
    is_glob = marker == "*" and text[-1][0] == "/"
    return "_" in marker or is_glob or bool(start and _OPERAND.match(text[start - 1][0]))


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # Only once an answer has a star or a backtick.

    return MarkdownIt("zero").enable(["backticks", "emphasis"])
