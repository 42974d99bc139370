"""A session's documents, and the passages among them that bear on a question."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from foveal.documents.excerpt import Excerpt, section
from foveal.documents.sources import Source, read_documents
from foveal.retrieval.passages import split
from foveal.retrieval.words import WordIndex, postings

DEFAULT_BUDGET = 4000


class Library:
    def __init__(
        self,
        sources: Iterable[Source | Literal[0]],
        *,
        encoding: str | None = None,
        exclude: str | Sequence[str] = (),
        pages: str | Sequence[str] | None = None,
        cache: Path | None = None,
        embedder: str | None = None,
        leave_out: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        self.documents = read_documents(
            sources, encoding, leave_out, exclude=exclude, pages=pages, cache=cache
        )
        self._index: tuple[list[Excerpt], WordIndex] | None = None

    def prepare(self) -> None:
        """Builds the index now, which the first question would otherwise do."""
        if self._index is None:
            own = [[Excerpt(x, p.start, p.stop) for p in split(x)] for x in self.documents]
            rows = [postings(map(section, passages)) for passages in own]
            words = WordIndex(rows, [len(passages) for passages in own])
            self._index = [passage for passages in own for passage in passages], words

    def choose(
        self,
        question: str,
        count_tokens: Callable[[str], int],
        budget: int = DEFAULT_BUDGET,
        earlier: Sequence[str] = (),
    ) -> list[Excerpt]:
        """The best passages that fit the budget, best first."""
        self.prepare()
        assert self._index is not None
        passages, words = self._index
        scores = words.scores(question) + 0.3 * words.scores(" ".join(earlier[-2:]))
        chosen = []
        for number in np.argsort(-scores, kind="stable"):
            if (budget := budget - count_tokens(section(passages[number]))) < 0:
                break
            chosen.append(passages[number])
        return chosen
