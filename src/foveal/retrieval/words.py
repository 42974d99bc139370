"""Ranking by words: BM25 over stems, the parts of identifiers, and pairs of CJK characters."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import Stemmer
import xxhash
from numpy.typing import NDArray

# How often a term, known by its hash, is in a passage.
POSTING = np.dtype([("term", "<u8"), ("passage", "<u4"), ("count", "<u4")])
_K1, _B = 1.2, 0.75
# Thai, Lao, Myanmar, Khmer, kana, Chinese and Korean, whose words spaces do not part.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_MARKS = "\u0900-\u0963\u0966-\u0dff"  # \w lacks the vowel signs of Indic scripts.
_WORD = re.compile(rf"[{_UNSPACED}]+|(?:[^\W{_UNSPACED}]|[{_MARKS}]){{1,80}}")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_JOINT = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ACCENT = re.compile("[\u0300-\u036f]")


def terms(text: str) -> list[str]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text))
    return [term for word in words for term in _terms_of(word)]


@lru_cache(1 << 16)
def _terms_of(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED.match(word):
        return *word, *(word[at : at + 2] for at in range(len(word) - 1))
    plain = _ACCENT.sub("", unicodedata.normalize("NFD", word))
    parts = [part.casefold() for part in _JOINT.split(plain) if part]
    if len(parts) > 1:  # So parseHeader is nearer to parse_header than to "parse a header".
        parts.append("".join(parts))
    return tuple(Stemmer.Stemmer("english", 0).stemWords(parts))  # None may be shared by threads.


def postings(texts: Iterable[str]) -> NDArray[np.void]:
    rows = (
        (_hash(term), number, count)
        for number, text in enumerate(texts)
        for term, count in Counter(terms(text)).items()
    )
    return np.fromiter(rows, POSTING)


def _hash(term: str) -> int:
    return xxhash.xxh3_64_intdigest(term.encode())


class WordIndex:
    """Its statistics are those of the passages that it is given, and of no others."""

    def __init__(self, documents: Sequence[NDArray[np.void]], sizes: Sequence[int]) -> None:
        """Takes each document's postings, and its number of passages."""
        firsts = np.cumsum([0, *sizes])
        self._terms = np.concatenate([rows["term"] for rows in documents])
        self._counts = np.concatenate([rows["count"] for rows in documents])
        self._passages = np.concatenate(
            [rows["passage"] + first for rows, first in zip(documents, firsts, strict=False)]
        )
        lengths = np.bincount(self._passages, self._counts, firsts[-1])
        self._saturation = _K1 * (1 - _B + _B * lengths / (lengths.mean() or 1))

    def scores(self, question: str) -> NDArray[np.float64]:
        """[passages]: zero for those that have none of its terms."""
        size = len(self._saturation)
        wanted = np.array([_hash(term) for term in set(terms(question))], np.uint64)
        rows = np.flatnonzero(np.isin(self._terms, wanted))
        _, term, holders = np.unique(self._terms[rows], return_inverse=True, return_counts=True)
        rarity = np.log1p((size - holders + 0.5) / (holders + 0.5))
        passages, counts = self._passages[rows], self._counts[rows]
        gains = rarity[term] * counts * (_K1 + 1) / (counts + self._saturation[passages])
        return np.bincount(passages, gains, size).astype(np.float64)
