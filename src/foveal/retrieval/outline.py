"""The headings of prose and the definitions of source code."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from foveal.documents.document import Document

_PROSE_SUFFIXES = {"", ".md", ".markdown", ".mdx", ".qmd", ".rmd", ".rst", ".text", ".txt"}
_PROSE = re.compile(
    r"(?m)^(?:(?P<fence>```|~~~)"
    r"|(?P<marks>#{1,6}) +(?P<marked>\S.{0,200})$"
    r"|(?P<underlined>[^\s=*~^-].{0,200})\n(?P<line>[=*~^-])(?P=line){2,}+ *$"
    r"|(?P<numbered>(?P<number>\d{1,2}(?:\.\d{1,2}){1,4})\.? +[^\W\d_a-z][^\n.]{2,70})$)"
)
_MODIFIER = r"(?:export|default|pub(?:\(\w+\))?|public|private|protected|static|abstract|async)"
_KEYWORD = r"(?:def|class|fn|fun|func|function|struct|impl|interface|enum|trait|module|namespace)"
_CODE = re.compile(
    # The comments and decorators above a definition belong to it.
    r"(?m)^(?:[ \t]*+(?:@|#|//).*+\n){0,12}+(?P<indent>[ \t]*+)"
    rf"(?:(?:{_MODIFIER} ){{0,3}}{_KEYWORD} (?:\([^()\n]{{0,80}}\) )?(?P<name>\w+)"
    r"(?= ?[(:<{\n]| (?:extends|implements|for) )"
    # A function of C or Java.
    r"|(?!(?:else|return|new)\b)(?:[\w:<>,*&\[\]]++ ){1,6}+[*&]?(?P<function>[\w:~]++)\(.*+(?<=\{))"
)


class Heading(NamedTuple):
    start: int
    level: int  # It lies within the last heading of a lower level.
    title: tuple[int, int]  # Its start and stop.


def outline(document: Document) -> list[Heading]:
    suffix = PurePosixPath(document.name).suffix.lower()
    if suffix in _PROSE_SUFFIXES or not document.has_lines:
        return list(_headings(document.text))
    return [
        Heading(match.start(), len(match["indent"]), match.span(match.lastgroup or 0))
        for match in _CODE.finditer(document.text)
    ]


def _headings(text: str) -> Iterator[Heading]:
    fence, underlines = None, dict[str, int]()
    for match in _PROSE.finditer(text):
        if match["fence"]:
            fence = None if fence == match["fence"] else fence or match["fence"]
        elif fence:
            continue
        elif match["marks"]:
            yield Heading(match.start(), len(match["marks"]), _span(match, "marked", "# "))
        elif match["line"]:  # As in reStructuredText, underlines rank by their first use.
            level = underlines.setdefault(match["line"], len(underlines) + 1)
            yield Heading(match.start(), level, _span(match, "underlined"))
        else:
            yield Heading(match.start(), match["number"].count(".") + 1, match.span("numbered"))


def _span(match: re.Match[str], group: str, trailing: str | None = None) -> tuple[int, int]:
    return match.start(group), match.start(group) + len(match[group].rstrip(trailing))
