"""Which of the passages that were chosen for a question still have to be shown."""

from collections.abc import Iterator, Sequence

from foveal.documents.document import Document
from foveal.documents.excerpt import Excerpt


def unseen(
    chosen: Sequence[Excerpt], seen: Sequence[Excerpt], documents: Sequence[Document]
) -> tuple[Excerpt, ...]:
    """The chosen text that no seen passage holds, in the order of the documents."""
    places = {document: at for at, document in enumerate(documents)}
    pieces = (piece for passage in chosen for piece in _outside(passage, seen))
    found = (piece for piece in pieces if piece.text.strip())
    return tuple(sorted(found, key=lambda piece: (places[piece.document], piece.start)))


def _outside(passage: Excerpt, others: Sequence[Excerpt]) -> Iterator[Excerpt]:
    document, start = passage.document, passage.start
    for other in sorted((x for x in others if x.document == document), key=lambda x: x.start):
        if start < other.stop and other.start < passage.stop:
            if start < other.start:
                yield Excerpt(document, start, other.start)
            start = other.stop
    if start < passage.stop:
        yield Excerpt(document, start, passage.stop)
