"""Joins lines into messages. Triple quotes, as in Ollama, or `!multi`, as in llm, span lines."""

import re
from collections.abc import Iterable, Iterator

_QUOTES = '"""'
_QUOTED = re.compile(rf"\s*(?P<command>/set +system +|/system +)?{_QUOTES}(?P<rest>.*)")
_MULTI = re.compile(r"\s*!multi(?: +(?P<word>\S+))?\s*")


def is_unfinished(first: str, last: str | None) -> bool:
    """Whether a message goes on after its `last` line, which is None if it has only its first."""
    if multi := _MULTI.fullmatch(first):
        return last is None or last.split() != ["!end", *filter(None, [multi["word"]])]
    quoted = _QUOTED.match(first)
    if quoted is None or _QUOTES in quoted["rest"]:
        return False
    return last is None or not last.rstrip().endswith(_QUOTES)


def grouped(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    for line in lines:
        held.append(line.rstrip("\r\n"))
        if not is_unfinished(held[0], held[-1] if held[1:] else None):
            yield "\n".join(held)
            held = []
    if held:
        yield "\n".join(held)


def unquoted(message: str) -> str:
    """The message without what spans its lines. Quoted text is never a command."""
    first, *others = message.strip().split("\n")
    command = ""
    if _MULTI.fullmatch(first):
        is_ended = others and not is_unfinished(first, others[-1])
        text = "\n".join(others[:-1] if is_ended else others)
    elif (quoted := _QUOTED.match(first)) and _QUOTES not in quoted["rest"].removesuffix(_QUOTES):
        command = quoted["command"] or ""
        text = "\n".join([quoted["rest"], *others]).removesuffix(_QUOTES)
    else:
        return message.strip()
    text = text.rstrip().lstrip("\n")
    return command + text if command or not text.startswith("/") else f"/{text}"
