"""The turns of a conversation, and how many of them the model still sees."""

from dataclasses import dataclass, replace

from foveal.documents.document import Document
from foveal.documents.excerpt import Excerpt
from foveal.session.answer import Answer
from foveal.session.coverage import Dropped
from foveal.settings import ReadMode


@dataclass(frozen=True)
class View:
    """The first turn that a prompt holds, and the first whose passages it holds."""

    turns_from: int = 0
    passages_from: int = 0


@dataclass(frozen=True)
class Turn:
    answer: Answer
    read: ReadMode | None = None  # As it was asked.
    passages: tuple[Excerpt, ...] = ()  # Those that came with its question.
    view: View = View()  # Of its own prompt. Each turn has one, so that `undo` undoes a drop.


History = tuple[Turn, ...]


def last_view(history: History) -> View:
    return history[-1].view if history else View()


def in_view(history: History, view: View) -> History:
    """The turns that the model sees, each with only the passages that it sees."""
    turns = enumerate(history[view.turns_from :], view.turns_from)
    return tuple(x if at >= view.passages_from else replace(x, passages=()) for at, x in turns)


def passages_of(turns: History) -> tuple[Excerpt, ...]:
    return tuple(passage for turn in turns for passage in turn.passages)


def dropped_between(history: History, before: View, after: View) -> Dropped | None:
    counts = [len(passages_of(in_view(history, view))) for view in (before, after)]
    dropped = Dropped(after.turns_from - before.turns_from, counts[0] - counts[1])
    return dropped if dropped.turns or dropped.passages else None


def keeping_to(history: History, documents: tuple[Document, ...]) -> History:
    """Without the passages of documents that have gone or changed."""
    present = {document: document for document in documents}

    def kept(turn: Turn) -> tuple[Excerpt, ...]:
        found = (x for x in turn.passages if x.document in present)
        return tuple(replace(x, document=present[x.document]) for x in found)

    return tuple(replace(turn, passages=kept(turn)) for turn in history)
