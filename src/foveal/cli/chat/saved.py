"""The format of a saved chat."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from foveal.errors import FovealError
from foveal.formats import CHAT
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS, ReadMode, WeightChoice
from foveal.text.messages import Effort


@dataclass(frozen=True)
class SavedSettings:
    """The keywords of `Session` that shape a prompt or its answer. The rest suit one machine."""

    weights: WeightChoice = DEFAULT_WEIGHTS
    threshold: float = DEFAULT_THRESHOLD
    system: str | None = None
    reasoning: bool | Effort | None = None
    reasoning_budget: int | None = None
    template_kwargs: dict[str, Any] | None = None
    read: ReadMode = "auto"
    passage_tokens: int | None = None
    any_order: bool = False
    exclude: tuple[str, ...] = ()
    pages: tuple[str, ...] | None = None
    encoding: str | None = None
    embedder: str | None = None


@dataclass(frozen=True)
class SavedChat:
    model: str
    settings: SavedSettings
    temperature: float
    max_new_tokens: int | None
    sources: tuple[str, ...]  # Absolute paths.
    documents: dict[str, str]  # The digest of each one's text, by name.
    conversation: dict[str, Any]  # `Session.state()`.

    @property
    def turns(self) -> list[tuple[str, str]]:
        """Each question, with its answer."""
        return [(turn["question"], turn["text"]) for turn in self.conversation["turns"]]


def encode(chat: SavedChat) -> bytes:
    fields = {"format": CHAT.name, "version": CHAT.version, **asdict(chat)}
    # A path that is not UTF-8 holds surrogates, which this writes as JSON's own escapes.
    return (
        json.dumps(fields, ensure_ascii=False, indent=1).encode(errors="backslashreplace") + b"\n"
    )


def decode(path: Path, content: bytes) -> SavedChat:
    from pydantic import TypeAdapter, ValidationError  # Slow to import, and saving needs none.

    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FovealError(f"{path} is damaged, or not a saved chat: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != CHAT.name:
        raise FovealError(f"{path} is not a saved chat")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise FovealError(f"{path} is damaged: it has no valid format version")
    if version > CHAT.version:
        raise FovealError(
            f"{path} has format version {version}, but this release reads up to version "
            f"{CHAT.version}; upgrade Foveal"
        )
    try:
        TypeAdapter(_Readable).validate_python(fields)
        chat = TypeAdapter(SavedChat).validate_python(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise FovealError(f"{path} is damaged at {place}: {fault['msg']}") from None
    if "\0" in "".join([chat.model, *chat.sources]):
        raise FovealError(f"{path} is damaged: a path in it has a null character")
    return chat


# What `turns` needs of a conversation. `Session.restore` checks the rest.
@dataclass
class _Turn:
    question: str
    text: str


@dataclass
class _Conversation:
    turns: list[_Turn]


@dataclass
class _Readable:
    conversation: _Conversation
