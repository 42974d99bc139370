"""From a `draft` argument to the proposers of a model's answers."""

import os
import warnings
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from foveal.engine.drafts import ProposerFactory
from foveal.engine.lookup import Lookup
from foveal.engine.smaller_model import WINDOW, SmallerModel
from foveal.errors import FovealError
from foveal.formats import DRAFTER_FILE
from foveal.loading.opened import OpenedModel, open_model
from foveal.models.base import Model
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS

if TYPE_CHECKING:
    from foveal.decode.eagle.drafter import Drafter

DraftChoice: TypeAlias = "str | os.PathLike[str] | Drafter | None"

_CHOICES = "'auto', 'lookup', 'none', a smaller model or a drafter's folder"
_COMPARED_TOKENS = 1000


class Drafts:
    """Refuses at once what does not suit the target, and loads a smaller model on first use."""

    def __init__(self, choice: DraftChoice, target: OpenedModel) -> None:
        self._choice, self._target = "none" if choice is None else choice, target
        self._smaller: OpenedModel | None = None
        self._trained: Drafter | None = None
        if choice is None or choice in ("auto", "lookup", "none"):
            return
        if isinstance(choice, str | os.PathLike) and not Path(choice, DRAFTER_FILE).exists():
            self._smaller = _smaller_model(os.fspath(choice), target)
        else:
            self._trained = _trained_drafter(choice, target)

    def proposers(self, model: Model) -> ProposerFactory | None:
        """For a `Request` to the loaded target."""
        traits = model.traits
        if self._choice == "auto":  # Elsewhere a pass's shape could flip a near tie.
            return Lookup if traits.takes_drafts and traits.is_chunk_invariant else None
        if self._choice == "none":
            return None
        if not traits.takes_drafts:
            warnings.warn("no drafts: this model's cache cannot take tokens back", stacklevel=1)
            return None
        if self._smaller is not None:
            size = min(self._smaller.vocab_size, self._target.vocab_size)
            return partial(SmallerModel, self._smaller_model, size)
        if self._trained is None:
            return Lookup
        import torch

        from foveal.decode.eagle.drafter import EagleProposer

        drafter = self._trained.to("cpu")
        return lambda prompt: EagleProposer(
            drafter, lambda ids: torch.from_numpy(model.embed(ids.numpy()))
        )

    @cached_property
    def _smaller_model(self) -> Model:
        assert self._smaller is not None
        return self._smaller.load(DEFAULT_THRESHOLD)[0]


def _smaller_model(name: str, target: OpenedModel) -> OpenedModel:
    try:
        smaller = open_model(name, DEFAULT_WEIGHTS)
    except FovealError as error:
        raise FovealError(f"a draft is {_CHOICES}; '{name}' is neither: {error}") from None
    if (smaller.context_length or WINDOW) < WINDOW:
        raise FovealError(f"{name} cannot draft, since its window is under {WINDOW:,} tokens")
    size = min(smaller.vocab_size, target.vocab_size)
    tokens = range(0, size, max(size // _COMPARED_TOKENS, 1))
    # A few may differ, as special tokens do between the sizes of one family.
    if 20 * sum(smaller.tokenizer.piece(x) != target.tokenizer.piece(x) for x in tokens) > len(
        tokens
    ):
        raise FovealError(f"{name} cannot draft for {target.name}, whose vocabulary is another")
    return smaller


def _trained_drafter(choice: "str | os.PathLike[str] | Drafter", target: OpenedModel) -> "Drafter":
    from foveal.decode.eagle.drafter import Drafter, Sizes  # Only its users wait for torch.

    drafter = Drafter.load(choice) if isinstance(choice, str | os.PathLike) else choice
    if not isinstance(drafter, Drafter):
        raise FovealError(f"a draft is {_CHOICES}; {choice!r} is neither")
    drafter.check_target(Sizes(target.hidden_size, target.num_layers, target.vocab_size))
    return drafter
