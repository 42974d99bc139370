"""Finds the sentences of the documents that an answer drew on."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from foveal.documents.excerpt import Excerpt, place_of
from foveal.documents.sentences import sentences
from foveal.text.pieces import Located

T = TypeVar("T")

MOST_SOURCES = 5
_FAINTEST = 0.25  # Of the first source's weight.
_QUOTE_CHARACTERS = 300
_UNSPACED = r"\u2e80-\u9fff"  # Chinese and Japanese, where each character counts as a word.
_WORDS = re.compile(rf"[^\W{_UNSPACED}]+|\w")


@dataclass(frozen=True)
class Citation:
    """A place in a document, and what stands there."""

    file: str
    quote: str
    weight: float  # Its share of the evidence, which a list of the best few need not exhaust.
    page: int | None = None
    lines: tuple[int, int] | None = None  # The first and the last, in a file of plain text.

    @property
    def place(self) -> str:
        """Such as "report.pdf, page 3" or "a.py, lines 10-24"."""
        return place_of(self.file, (self.page, self.page) if self.page else None, self.lines)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"lines": self.lines and list(self.lines)}
        return {name: value for name, value in fields.items() if value is not None}


class Placement:
    """Where a prompt holds its excerpts. They are in its order, each after its document's name."""

    def __init__(self, excerpts: Sequence[Excerpt], prompt: Located) -> None:
        self._excerpts, self._offsets = excerpts, prompt.offsets or []
        self._found: list[tuple[int, int, Excerpt]] = []  # With their characters in the prompt.
        stop = 0
        for excerpt in map(_stripped, excerpts):
            # A template may rewrite a text. It is then not found, and gets no votes.
            heading = prompt.text.find(label := f"Document: {excerpt.document.name}", stop)
            start = prompt.text.find(excerpt.text, heading + len(label)) if heading >= 0 else -1
            if start >= 0:
                self._found.append((start, stop := start + len(excerpt.text), excerpt))

    @property
    def keys(self) -> range | None:
        """The positions from the first excerpt to the last, if they are known."""
        if not (self._found and self._offsets):
            return None
        first = bisect_right(self._offsets, self._found[0][0], key=itemgetter(1))
        return range(first, bisect_left(self._offsets, self._found[-1][1], key=itemgetter(0)))

    def cite(self, votes: NDArray[np.float64] | None, words: str) -> tuple[Citation, ...]:
        """Goes by the votes for each position, and without any by what shares the `words`."""
        scored = [] if votes is None else list(self._by_votes(votes))
        if not scored:
            quotes = [quote for excerpt in self._excerpts for quote in _quotes(excerpt)]
            scores = _shared_words([quote.text for quote in quotes], words)
            scored = list(zip(quotes, scores, strict=True))
        return tuple(
            Citation(quote.document.name, quote.text, weight, quote.page, quote.lines)
            for quote, weight in _best(scored)
        )

    def _by_votes(self, votes: NDArray[np.float64]) -> Iterator[tuple[Excerpt, float]]:
        positions = np.flatnonzero(votes)
        # By its last character, since a token may begin with the space before a sentence.
        places = np.array([self._offsets[position][1] - 1 for position in positions.tolist()])
        for start, stop, excerpt in self._found:
            is_inside = (start <= places) & (places < stop)
            if is_inside.any():
                ranges = list(_ranges(excerpt))
                inside = places[is_inside] - start + excerpt.start
                numbers = np.searchsorted([first for first, _ in ranges], inside, "right") - 1
                totals = np.bincount(numbers, votes[positions[is_inside]])
                for number in np.flatnonzero(totals).tolist():
                    yield Excerpt(excerpt.document, *ranges[number]), float(totals[number])


def cite_notes(sources: Sequence[Citation], answer: str) -> tuple[Citation, ...]:
    """For an answer from notes: of the notes' own sources, those that show in its words."""
    shared = _shared_words([source.quote for source in sources], answer)
    scored = [(x, x.weight * (1 + words)) for x, words in zip(sources, shared, strict=True)]
    return tuple(replace(source, weight=weight) for source, weight in _best(scored))


def _best(scored: Sequence[tuple[T, float]]) -> list[tuple[T, float]]:
    """The highest few, each with its share of all."""
    total = sum(score for _, score in scored)
    best = sorted(scored, key=itemgetter(1), reverse=True)[:MOST_SOURCES]
    strong = (pair for pair in best if pair[1] >= _FAINTEST * best[0][1] > 0)
    return [(item, round(score / total, 3)) for item, score in strong]


def _shared_words(texts: Sequence[str], words: str) -> list[float]:
    """For each text, its words that are among `words`. The rarer one is, the more it counts."""
    wanted = set(_WORDS.findall(words.casefold()))
    shared = [sorted(wanted.intersection(_WORDS.findall(text.casefold()))) for text in texts]
    counts = Counter(word for own in shared for word in own)
    return [sum(math.log(1 + len(texts) / counts[word]) for word in own) for own in shared]


def _quotes(excerpt: Excerpt) -> Iterator[Excerpt]:
    return (Excerpt(excerpt.document, *span) for span in _ranges(excerpt))


def _ranges(excerpt: Excerpt) -> Iterator[tuple[int, int]]:
    """Of its sentences, in its document. A blank line ends one, and so none leaves its page."""
    for start, stop in sentences(excerpt.text, _QUOTE_CHARACTERS):
        yield excerpt.start + start, excerpt.start + stop


def _stripped(excerpt: Excerpt) -> Excerpt:
    text = excerpt.text
    start = excerpt.start + len(text) - len(text.lstrip())
    return Excerpt(excerpt.document, start, start + len(text.strip()))
