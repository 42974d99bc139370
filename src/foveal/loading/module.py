"""The engine's way to a transformers model that the program has already loaded."""

import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase

from foveal.engine.sampling import GenerationSettings
from foveal.errors import FovealError
from foveal.formats import is_converted
from foveal.hf.caching.stamp import weights_sample, weights_version
from foveal.hf.enable import enable
from foveal.hf.engine.generation import settings_of
from foveal.hf.native.export import why_not_native
from foveal.hf.native.plan import HookTables
from foveal.hf.packed.modules import weight_format
from foveal.hf.state import EnabledState, decoder_of, enabled_state, state_of
from foveal.hf.stop_tokens import complete_stop_tokens
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.loading.checkpoint import load_tokenizer
from foveal.loading.cold_start import native_over, through_transformers
from foveal.loading.limits import ModelSummary, context_length_of
from foveal.loading.opened import OpenedModel
from foveal.loading.prepared.manifest import Origin
from foveal.models.base import Model


class LoadedModule:
    """Runs on the model's own tensors."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._decoder = model, decoder_of(model)
        self._check_usable()
        self.name = str(model.name_or_path) or type(model).__name__
        self._hf_tokenizer = _tokenizer_for(model, tokenizer)
        self.tokenizer = wrap_tokenizer(self._hf_tokenizer)
        config = model.config.get_text_config(decoder=True)
        self.summary = ModelSummary(
            context_length_of(config),
            config.vocab_size,
            getattr(config, "hidden_size", 0),
            getattr(config, "num_hidden_layers", 0),
            is_converted(model.config),
        )

    def open(self) -> OpenedModel:
        origin = Origin(self.name, weight_format(self._decoder), "", {}, None, {})
        return OpenedModel(origin, self)

    def enable(self, threshold: float, memory: int | None) -> None:
        """A model that is already enabled keeps its own settings."""
        if state_of(self._decoder) is None:
            enable(self._model, threshold=threshold, memory=memory)

    @property
    def threshold(self) -> float:
        return self._state.threshold

    @property
    def memory(self) -> int | None:
        return self._state.budget.total if self._state.budget else None

    @property
    def has_hooks(self) -> bool:
        """Other than Foveal's. No fingerprint tells what they do, so nothing is stored."""
        return len(self._hooks()) > len(self._state.hooks)

    def version(self) -> tuple[object, ...]:
        """Changes with the weights, adapters, hooks and settings, which all outdate a cache."""
        self._check_usable()
        weights = weights_version(self._model), weights_sample(self._model)
        return *weights, *self._hooks(), self.threshold, self.memory, self._state.cache_dtype

    def load(
        self, threshold: float, memory: int | None, folder: Path | None, modules: bool
    ) -> tuple[Model, GenerationSettings]:
        """As `OpenedModel.load`, for the model's own threshold and budget."""
        model = self._model
        if modules or why_not_native(model):
            return through_transformers(model, threshold, None, folder), self._generation()
        return native_over(model, self.name, threshold, memory, folder), self._generation()

    @property
    def _state(self) -> EnabledState:
        return enabled_state(self._decoder)

    def _hooks(self) -> list[Any]:
        return HookTables(self._model.modules()).hooks()

    def _generation(self) -> GenerationSettings:
        """With every end token, but without changing where the model's own `generate` stops."""
        own = copy.deepcopy(self._model.generation_config)
        stand_in = SimpleNamespace(config=self._model.config, generation_config=own)
        complete_stop_tokens(stand_in, self._hf_tokenizer)
        stops = own.eos_token_id
        listed = (stops,) if isinstance(stops, int) else tuple(stops or ())
        return replace(settings_of(self._model), stop_tokens=listed)

    def _check_usable(self) -> None:
        model = self._model
        if not model.can_generate():
            raise FovealError(f"{type(model).__name__} has no head to write with; give a causal LM")
        if model.device.type != "cpu":
            raise FovealError(f"sessions run on the CPU, and this model is on {model.device}")
        if self._decoder.training:
            raise FovealError("the model is in training mode; call its eval() first")


def _tokenizer_for(model: Any, tokenizer: object) -> PreTrainedTokenizerBase:
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if tokenizer is not None:
        raise TypeError(f"expected a transformers tokenizer, not {type(tokenizer).__name__}")
    try:
        return load_tokenizer(model.name_or_path)
    except FovealError as error:
        raise FovealError(f"give this model's tokenizer as tokenizer=, since {error}") from error
