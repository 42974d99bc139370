"""The passages of some documents, with their terms and vectors.

The store holds these by the digest of their text. So an edit costs only its own file, and nothing
can be found but what the documents hold now.
"""

import json
import threading
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import PurePosixPath

import numpy as np
import xxhash
from numpy.typing import NDArray

from foveal.documents.document import Document
from foveal.documents.excerpt import Excerpt
from foveal.documents.store import Store
from foveal.host.digest import digest
from foveal.progress import Step
from foveal.retrieval.encoders.embedder import Embedder, in_parallel
from foveal.retrieval.passages import Passage, split
from foveal.retrieval.words import POSTING, WordIndex, postings

_BLOCK = 16  # Passages whose vectors are stored together. An interrupted build resumes at a block.


class Index:
    """Passages are numbered through all documents, in order."""

    def __init__(self, documents: Sequence[Document], store: Store) -> None:
        self._documents = documents
        self._passages, rows = list[list[Passage]](), []
        with Step("Splitting into passages", sum(len(x.text) for x in documents)) as step:
            for document in documents:
                passages, terms = _analysed(document, store)
                self._passages.append(passages)
                rows.append(terms)
                step.advance(len(document.text))
        sizes = [len(passages) for passages in self._passages]
        self._firsts = [0, *accumulate(sizes)]
        self.words = WordIndex(rows, sizes)
        self.neighbours = _neighbours(sizes)

    def __len__(self) -> int:
        return self._firsts[-1]

    def numbers_of(self, document: int) -> range:
        return range(self._firsts[document], self._firsts[document + 1])

    def excerpt(self, number: int) -> Excerpt:
        document, passage = self._find(number)
        return Excerpt(document, passage.start, passage.stop)

    def text(self, number: int) -> str:
        """As the encoders read it. It has no folder's name, which changes with the other files."""
        document, passage = self._find(number)
        body = " ".join(document.text[passage.start : passage.stop].split())
        return f"{PurePosixPath(document.name).name} {passage.headings(document.text)}\n{body}"

    def vectors(self, embedder: Embedder, store: Store) -> NDArray[np.float32]:
        """[passages, channels], of length one up to rounding."""
        vectors, missing = np.empty((len(self), embedder.width), np.float32), []

        def place(block: range, data: bytes) -> None:
            vectors[block.start : block.stop] = np.frombuffer(data, "<f2").reshape(len(block), -1)

        for at, document in enumerate(self._documents):
            numbers, name = self.numbers_of(at), PurePosixPath(document.name).name
            text = document.text
            for first in range(0, len(numbers), _BLOCK):
                block, own = (
                    numbers[first : first + _BLOCK],
                    self._passages[at][first : first + _BLOCK],
                )
                texts = [f"{x.headings(text)}\0{text[x.start : x.stop]}" for x in own]
                key = _key("vectors", [embedder.fingerprint, name], "\0".join(texts))
                if (data := store.get(key)) is None:
                    missing.append((key, block, sum(len(self.text(x)) for x in block)))
                else:
                    place(block, data)
        if not missing:
            return vectors
        lock = threading.Lock()

        def embed(work: tuple[str, range, int]) -> None:
            key, block, size = work
            data = np.array([embedder.passage(self.text(x)) for x in block], "<f2").tobytes()
            with lock:
                store.put(key, data)
                place(block, data)
                step.advance(size)

        # In the order of their keys, blocks are a fair sample, and so is the pace so far.
        with Step("Indexing", sum(size for _, _, size in missing)) as step:
            in_parallel(embed, sorted(missing, key=lambda work: work[0]))
        return vectors

    def _find(self, number: int) -> tuple[Document, Passage]:
        at = bisect_right(self._firsts, number) - 1
        return self._documents[at], self._passages[at][number - self._firsts[at]]


def _analysed(document: Document, store: Store) -> tuple[list[Passage], NDArray[np.void]]:
    pages = [(page.start, page.stop) for page in document.pages]
    key = _key("spans", [document.name, document.has_lines, pages], document.text)
    if (data := store.get(key)) is not None:
        listed, _, rows = data.partition(b"\n")
        return [Passage(*fields) for fields in json.loads(listed)], np.frombuffer(rows, POSTING)
    passages = split(document)
    name, text = document.name, document.text
    terms = postings(f"{name} {x.headings(text)} {text[x.start : x.stop]}" for x in passages)
    store.put(key, json.dumps(passages).encode() + b"\n" + terms.tobytes())
    return passages, terms


def _neighbours(sizes: list[int]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The passage before each and the one after it. At a document's end, the other stands in."""
    stops = np.repeat(np.cumsum(sizes), sizes)
    starts, own = stops - np.repeat(sizes, sizes), np.arange(len(stops))
    before = np.where(own > starts, own - 1, np.minimum(own + 1, stops - 1))
    return before, np.where(own + 1 < stops, own + 1, before)


def _key(kind: str, fields: object, text: str) -> str:
    return digest([kind, fields, xxhash.xxh3_128_hexdigest(text.encode())])
