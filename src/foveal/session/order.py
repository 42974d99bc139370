"""Arranges documents so that as many as possible follow a text that is already cached."""

from collections.abc import Iterable, Sequence

from foveal.documents.document import Document, section
from foveal.engine.tokens import common_prefix


def arranged(documents: Sequence[Document], lead: str, cached: Iterable[str]) -> list[Document]:
    """The longest run of them that one of the cached texts has, and then the rest as given.

    lead: what a prompt has before its first document
    """
    sections: dict[str, dict[int, str]] = {}  # By their first line, and then by their place.
    for at, document in enumerate(documents):
        text = f"{section(document)}\n\n"
        sections.setdefault(text.partition("\n")[0], {})[at] = text
    runs = (_run(text, len(lead), sections) for text in cached if text.startswith(lead))
    # Of equals the one nearest to the given order, so that listing a folder decides nothing.
    _, run = min(((-length, run) for length, run in runs), default=(0, []))
    return [documents[at] for at in dict.fromkeys([*run, *range(len(documents))])]


def _run(text: str, start: int, sections: dict[str, dict[int, str]]) -> tuple[int, list[int]]:
    """Up to where the text consists of sections, and which. The last may match only in part."""
    run: dict[int, None] = {}
    while True:
        named = sections.get(text[start : text.find("\n", start)], {})
        lengths = {
            at: common_prefix(own, text[start : start + len(own)])
            for at, own in named.items()
            if at not in run
        }
        if not lengths:
            return start, list(run)
        best = max(lengths, key=lengths.__getitem__)
        run[best], start = None, start + lengths[best]
        if lengths[best] < len(named[best]):
            return start, list(run)
