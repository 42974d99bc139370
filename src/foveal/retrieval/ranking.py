"""Ordering passages for a question, by words and by meaning."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from foveal.documents.document import Document
from foveal.documents.store import Store
from foveal.errors import FovealError
from foveal.retrieval.encoders.embedder import Embedder
from foveal.retrieval.index import Index
from foveal.retrieval.mentions import named_files
from foveal.retrieval.selection import in_turns

Scores = NDArray[np.float64]

# It is small because a rare word that matches stands dozens of deviations above the mean.
_WORDS_SHARE = 0.1
_NEIGHBOUR_SHARE = 0.3
_EARLIER_QUESTIONS = 2


class Ranking:
    def __init__(self, documents: Sequence[Document], embedder: str | None, store: Store) -> None:
        self.index = Index(documents, store)
        self._names = [document.name for document in documents]
        self._embedder = _loaded(embedder, store) if embedder else None
        if self._embedder:
            self._vectors = self.index.vectors(self._embedder, store)

    def order(self, question: str, earlier: Sequence[str]) -> Iterator[int]:
        """The numbers of all passages, best first.

        A follow-up may lean on earlier questions or change the subject, so both readings take
        turns. So do the files that are named, lest one of them fill the budget.
        """
        readings = [question]
        if earlier:
            readings.append(" ".join([question, *reversed(earlier[-_EARLIER_QUESTIONS:])]))
        orders = [np.argsort(-self.scores(text), kind="stable") for text in readings]
        named = []
        for files in named_files(question, self._names):
            is_theirs = np.zeros(len(self.index), bool)
            for file in files:
                numbers = self.index.numbers_of(file)
                is_theirs[numbers.start : numbers.stop] = True
            named.append(in_turns([order[is_theirs[order]].tolist() for order in orders]))
        return in_turns([*named, in_turns([order.tolist() for order in orders])])

    def scores(self, question: str) -> Scores:
        scores = _standard(self.index.words.scores(question))
        if self._embedder:
            scores = _WORDS_SHARE * scores + (1 - _WORDS_SHARE) * _standard(self.meaning(question))
        # The passage that answers often lies beside the one that names the subject.
        before, after = self.index.neighbours
        return scores + _NEIGHBOUR_SHARE * np.maximum(scores[before], scores[after])

    def meaning(self, question: str) -> Scores:
        """Cosines. Unlike BLAS, einsum sums in one order on any number of threads."""
        assert self._embedder
        cosines = np.einsum("ij,j->i", self._vectors, self._embedder.question(question))
        return np.asarray(cosines, np.float64)


def _standard(scores: Scores) -> Scores:
    """In standard deviations from the mean, which puts BM25 and cosines on one scale."""
    return (scores - float(scores.mean())) / (float(scores.std()) or 1.0)


def _loaded(name: str, store: Store) -> Embedder | None:
    try:
        return Embedder(name, store)
    except MemoryError:
        raise
    except Exception as error:  # The tokenizer's errors have no class of their own.
        cause = error if isinstance(error, FovealError) else f"its files are faulty ({error!r})"
        warnings.warn(f"choosing passages by words alone, without {name}: {cause}", stacklevel=1)
        return None
