"""The files that a question names."""

import re
from collections import defaultdict
from collections.abc import Sequence

_NOT_A_WORD = re.compile(r"[\d_./ -]")
_NAME_CHARACTER = re.compile(r"[a-z0-9_/-]|\.[a-z0-9]")


def named_files(question: str, names: Sequence[str]) -> list[list[int]]:
    """For each mention, in order, the numbers of the files that it may mean.

    A mention is the end of a file's path. It may lack the suffix unless a plain word is left, which
    could be there by chance and counts only as a word does.
    """
    question = question.casefold().replace("\\", "/")
    files = defaultdict[int, list[int]](list)
    for number, name in enumerate(names):
        parts = name.casefold().split("/")
        stem = parts[-1].rpartition(".")[0]
        if (stem or parts[-1]) not in question:
            continue
        for first in range(len(parts)):
            for last in filter(None, (parts[-1], stem)):
                spelling = "/".join([*parts[first:-1], last])
                if _NOT_A_WORD.search(spelling) and not spelling.isdecimal():
                    for start in _places(spelling, question):
                        files[start].append(number)
    groups = dict.fromkeys(tuple(files[start]) for start in sorted(files))
    return [list(group) for group in groups]


def _places(spelling: str, question: str) -> list[int]:
    """Where it is not a part of a longer name."""
    return [
        match.start()
        for match in re.finditer(re.escape(spelling), question)
        if not _NAME_CHARACTER.match(question, match.end())
        and not (match.start() and _NAME_CHARACTER.match(question, match.start() - 1))
    ]
