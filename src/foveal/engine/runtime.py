"""A model with its tokenizer and prefix store, which any number of readers share."""

import os
import warnings
from dataclasses import replace
from functools import cached_property

from transformers import PreTrainedModel

from foveal.engine.checkpoint import Checkpoint, check_settings
from foveal.engine.reader import Reader
from foveal.engine.store.folder import Folder, size_limit
from foveal.engine.store.prefixes import PrefixStore
from foveal.hf.model import status
from foveal.hf.state import decoder_of, enabled_state
from foveal.settings import memory_size


class Runtime:
    """The weights load on first use, so that a prompt can be checked before."""

    def __init__(
        self,
        name: str,
        weights: str,
        threshold: float,
        cache: bool | str | os.PathLike[str],
        memory: int | str | None = None,
    ) -> None:
        check_settings(weights, threshold)
        self._weights, self._threshold, self._memory = weights, threshold, memory_size(memory)
        self._place = (Folder(None if cache is True else cache), size_limit()) if cache else None
        self.checkpoint = Checkpoint(name)
        self.tokenizer = self.checkpoint.tokenizer()

    @cached_property
    def model(self) -> PreTrainedModel:
        model = self.checkpoint.model(self._weights, self._threshold, memory=self._memory)
        state = enabled_state(decoder_of(model))
        if state.budget and self._place:
            state.budget = replace(state.budget, folder=self._place[0].root)
        layers = status(model).layers
        reasons = [layer.reason for layer in layers if layer.reason]
        if 0 < len(reasons) < len(layers):
            why = "; ".join(dict.fromkeys(reasons))
            message = f"{len(reasons)} of {len(layers)} layers use exact attention: {why}"
            warnings.warn(message, stacklevel=1)
        return model

    @property
    def has_budget(self) -> bool:
        return self._memory is not None

    def new_reader(self) -> Reader:
        return Reader(self.model, self._store)

    @cached_property
    def _store(self) -> PrefixStore | None:
        return self._place and PrefixStore(*self._place, self.model)
