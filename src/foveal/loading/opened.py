"""The engine's way to a model: its tokenizer and limits at once, and its weights later."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.engine.sampling import GenerationSettings
from foveal.loading.gguf.source import GgufSource, explained
from foveal.loading.limits import PromptLimits
from foveal.loading.names import full_name
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.loading.prepared.model import PreparedModel
from foveal.loading.source import changed_error
from foveal.loading.weight_choice import choose_weights
from foveal.models.base import Model
from foveal.progress import Step
from foveal.settings import check_threshold
from foveal.text.chat import prompt_pieces
from foveal.text.checks import check_chat, texts_of
from foveal.text.dialect import Dialect
from foveal.text.messages import Chat
from foveal.text.pieces import Located, encode_pieces, locate_pieces
from foveal.text.reply_format import ReplyFormat, reply_format
from foveal.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from foveal.loading.cold_start import ColdStart
    from foveal.loading.module import LoadedModule


@dataclass(frozen=True)
class ChatPrompt:
    """What a `Request` needs to answer a chat."""

    ids: list[int]
    reply_format: ReplyFormat | None
    located: Located | None = None


def open_model(name: str, weights: str) -> "OpenedModel":
    """Opens a model by its folder, its Hugging Face name, its short name or any name of a GGUF.

    If an earlier run has prepared it, this imports neither torch nor transformers.
    """
    name = full_name(name)
    with Step(f"Opening {name}"):
        return _open(name, choose_weights(name, weights))


def _open(name: str, weights: str) -> "OpenedModel":
    if gguf := GgufSource.of(name):
        gguf.fetch(name)
    origin = Origin.of(name, weights)
    if prepared := PreparedFolder().find(origin):
        _repeat(prepared.tokenizer_warnings)
        return OpenedModel(origin, prepared)
    if gguf:  # A wrong file is refused before torch takes seconds and hundreds of MB to import.
        from foveal.loading.gguf.support import read_supported

        with explained(name):
            read_supported(gguf.paths())
    with Step("Importing PyTorch"):
        from foveal.loading.cold_start import ColdStart

    origin = origin.now()  # That import took seconds, for torch and transformers.
    return OpenedModel(origin, ColdStart(origin))


class OpenedModel:
    """Enough of a model to build and check a prompt, before waiting for its weights."""

    def __init__(self, origin: Origin, start: "PreparedModel | ColdStart | LoadedModule") -> None:
        self._origin, self._start = origin, start
        self.name, self.weights = origin.name, origin.weights
        self.tokenizer: Tokenizer = start.tokenizer
        self.context_length = start.summary.context_length
        self.vocab_size = start.summary.vocab_size
        self.hidden_size = start.summary.hidden_size
        self.num_layers = start.summary.num_layers
        self.is_converted = start.summary.is_converted
        self._limits = PromptLimits(self.name, self.context_length, self.vocab_size)
        self._dialect = Dialect(self.tokenizer)

    def check_size(self, texts: Sequence[str]) -> None:
        """Raises `TooLongError` for texts far beyond the context, without tokenising them all."""
        self._limits.check_size(self.tokenizer, texts)

    def check_prompt(self, ids: Sequence[int]) -> None:
        """Raises `TooLongError` for a prompt beyond the context."""
        self._limits.check_prompt(ids)

    @property
    def can_reason(self) -> bool:
        return self._dialect.thoughts is not None

    def chat_prompt(self, chat: Chat, locate: bool = False) -> ChatPrompt:
        """Raises `ChatError` or `TooLongError` for a chat that cannot be answered.

        Any thread may call it.
        """
        pieces = self._pieces(chat)
        located = locate_pieces(self.tokenizer, pieces) if locate else None
        ids = located.ids if located else encode_pieces(self.tokenizer, pieces)
        self.check_prompt(ids)
        form = reply_format(self._dialect, chat, pieces[-1], self.vocab_size)
        return ChatPrompt(ids, form, located)

    def encode_chat(self, chat: Chat) -> list[int]:
        """Only the prompt's tokens, which may be somewhat more than the context holds."""
        return encode_pieces(self.tokenizer, self._pieces(chat))

    def _pieces(self, chat: Chat) -> list[str]:
        check_chat(chat, self.tokenizer.chat_template)
        self.check_size(texts := list(texts_of(chat)))
        pieces = prompt_pieces(self._dialect, chat)
        self._limits.check_pieces(len(pieces))
        if sum(map(len, pieces)) > 2 * sum(map(len, texts)):  # The template has added most of it.
            self.check_size(pieces)
        return pieces

    def load(
        self,
        threshold: float,
        memory: int | None = None,
        folder: Path | None = None,
        *,
        modules: bool = False,
    ) -> tuple[Model, GenerationSettings]:
        """Loads the weights, and prepares the model for later runs if it can be.

        memory: a budget for each cache, in bytes
        folder: where the rows beyond that budget go
        modules: whether the caller needs a `TransformersModel`, to look inside its modules
        """
        check_threshold(threshold)
        with Step(f"Loading {self.name}"):
            # A fingerprint tells 0 from 0.0.
            return self._load(float(threshold), memory, folder, modules)

    def _load(
        self, threshold: float, memory: int | None, folder: Path | None, modules: bool
    ) -> tuple[Model, GenerationSettings]:
        if modules and isinstance(self._start, PreparedModel):
            from foveal.loading.cold_start import ColdStart

            cold_start = ColdStart(self._origin)
            if self._origin.now() != self._origin:  # The caller already has the old tokenizer.
                raise changed_error(self.name)
            self._start = cold_start
        if not isinstance(self._start, PreparedModel):
            return self._start.load(threshold, memory, folder, modules)
        _repeat(self._start.weight_warnings)
        model = self._start.native_model(self.name, threshold, memory, folder)
        return model, self._start.generation


def _repeat(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=1)
