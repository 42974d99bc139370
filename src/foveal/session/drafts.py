"""From a session's `draft` argument to the proposers of its answers."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from foveal.engine.drafts import Proposer
from foveal.engine.lookup import Lookup
from foveal.errors import FovealError
from foveal.loading.opened import OpenedModel
from foveal.models.base import Model

if TYPE_CHECKING:
    from foveal.decode.eagle.drafter import Drafter

Draft: TypeAlias = "Drafter | Literal['lookup'] | None"


def open_draft(draft: "str | os.PathLike[str] | Drafter | None", target: OpenedModel) -> Draft:
    """Refuses a drafter that was trained for a model of other sizes."""
    if draft is None:
        return None
    if draft == "lookup":
        return "lookup"
    from foveal.decode.eagle.drafter import (
        Drafter,
        Sizes,
    )  # Only those who use a drafter wait for torch.

    if not (isinstance(draft, Drafter) or (draft and Path(draft).is_dir())):
        raise FovealError(f"a draft is 'lookup' or a drafter's folder; '{draft}' is neither")
    drafter = draft if isinstance(draft, Drafter) else Drafter.load(draft)
    drafter.check_target(Sizes(target.hidden_size, target.num_layers, target.vocab_size))
    return drafter


def proposer_factory(draft: Draft, model: Model) -> Callable[[Sequence[int]], Proposer] | None:
    """For a `Request`."""
    if draft is None:
        return None
    if not model.traits.takes_drafts:
        warnings.warn("no drafts: this model's cache cannot take tokens back", stacklevel=1)
        return None
    if draft == "lookup":
        return Lookup
    import torch

    from foveal.decode.eagle.drafter import EagleProposer

    drafter = draft.to("cpu")
    return lambda prompt: EagleProposer(
        drafter, lambda ids: torch.from_numpy(model.embed(ids.numpy()))
    )
