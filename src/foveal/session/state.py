"""A conversation as plain data. Saved chats hold it, so later releases must read these keys."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from foveal.documents.document import Document, check_text
from foveal.documents.excerpt import Excerpt
from foveal.engine.request import FinishReason
from foveal.errors import FovealError
from foveal.host.digest import digest
from foveal.session.answer import Answer
from foveal.session.citations import Citation
from foveal.session.coverage import Coverage, Dropped
from foveal.session.history import History, Turn, View
from foveal.session.schema import json_schema_of
from foveal.settings import ReadMode


@dataclass(frozen=True)
class State:
    history: History
    dropped_documents: Collection[str]
    order: Sequence[str]  # The documents' names, if `any_order` has arranged them.


def to_data(state: State) -> dict[str, Any]:
    turns = [_turn_to_data(turn) for turn in state.history]
    dropped, order = sorted(state.dropped_documents), list(state.order)
    return {"turns": turns, "dropped_documents": dropped, "order": order}


def from_data(data: object, documents: Sequence[Document]) -> State:
    """Leaves out the passages whose text is no longer where it was."""
    try:
        saved = _State.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the whole"
        raise FovealError(f"this is not a session's state: {place}: {problem['msg']}") from None
    by_name: dict[str, list[Document]] = {}
    for document in documents:
        by_name.setdefault(document.name, []).append(document)
    history = tuple(_turn(turn, at, by_name) for at, turn in enumerate(saved.turns))
    return State(history, saved.dropped_documents, saved.order)


class _Passage(BaseModel):
    document: str
    start: NonNegativeInt
    stop: NonNegativeInt
    digest: str


class _Figures(BaseModel):
    """The fields of an `Answer` that are stored as they are."""

    question: str
    text: str
    finish_reason: FinishReason | Literal["interrupted"] = "stop"
    prompt_tokens: NonNegativeInt = 0
    cached_tokens: NonNegativeInt = 0
    new_tokens: NonNegativeInt = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    exact_fraction: float = 1.0
    drafted_tokens: NonNegativeInt = 0
    accepted_tokens: NonNegativeInt = 0
    reasoning: str = ""
    reasoning_tokens: NonNegativeInt = 0


class _Turn(_Figures):
    json_schema: dict[str, Any] | None = None
    sources: tuple[Citation, ...] = ()
    read: Coverage | None = None
    dropped: Dropped | None = None
    asked_to_read: ReadMode | None = None
    passages: list[_Passage] = []
    turns_from: NonNegativeInt = 0
    passages_from: NonNegativeInt = 0


class _State(BaseModel):
    turns: list[_Turn]
    dropped_documents: list[str] = []
    order: list[str] = []


def _turn_to_data(turn: Turn) -> dict[str, Any]:
    answer = turn.answer
    return {
        **{name: getattr(answer, name) for name in _Figures.model_fields},
        "json_schema": json_schema_of(answer.schema),
        "sources": [source.as_json() for source in answer.sources],
        "read": answer.read and answer.read.as_json(),
        "dropped": answer.dropped and answer.dropped.as_json(),
        "asked_to_read": turn.read,
        "passages": [
            {
                "document": x.document.name,
                "start": x.start,
                "stop": x.stop,
                "digest": digest(x.text),
            }
            for x in turn.passages
        ],
        **asdict(turn.view),
    }


def _turn(saved: _Turn, number: int, documents: dict[str, list[Document]]) -> Turn:
    check_text("a saved turn", saved.question + saved.text)
    figures = {name: getattr(saved, name) for name in _Figures.model_fields}
    schema = json_schema_of(saved.json_schema)
    answer = Answer(
        **figures, schema=schema, sources=saved.sources, read=saved.read, dropped=saved.dropped
    )
    passages = []
    for passage in saved.passages:
        named = documents.get(passage.document, ())
        found = (Excerpt(document, passage.start, passage.stop) for document in named)
        passages += [x for x in found if digest(x.text) == passage.digest][:1]
    view = View(min(saved.turns_from, number), min(saved.passages_from, number))
    return Turn(answer, saved.asked_to_read, tuple(passages), view)
