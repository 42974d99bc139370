"""Loads a model through transformers, and prepares it so that later runs need not."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

import foveal
from foveal.engine.sampling import GenerationSettings
from foveal.formats import is_converted
from foveal.hf.enable import enable, status
from foveal.hf.engine.generation import settings_of
from foveal.hf.engine.model import TransformersModel
from foveal.hf.identity import fingerprint, fingerprint_fields, identify
from foveal.hf.native.export import export, why_not_native
from foveal.hf.state import decoder_of, enabled_state
from foveal.hf.stop_tokens import complete_stop_tokens
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.limits import ModelSummary
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.loading.prepared.model import PreparedModel
from foveal.loading.source import Source, changed_error
from foveal.models.base import Model
from foveal.models.native import NativeModel
from foveal.text.tokenizer import FastTokenizer


class ColdStart:
    """Loads the configuration and the tokenizer at once, and the weights in `load`.

    `origin` must have been taken before any of the model's files was read, so that `load` can tell
    if they have changed since.
    """

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        with _noting_warnings() as self._tokenizer_warnings:
            self._checkpoint = Checkpoint(origin.name)
            self._hf_tokenizer = self._checkpoint.tokenizer()
        self._first_folder = Source.of(origin.name).folder()  # A download has now chosen a commit.
        self.tokenizer = wrap_tokenizer(self._hf_tokenizer)
        limits, config = self._checkpoint.limits, self._checkpoint.config
        text_config = config.get_text_config(decoder=True)
        self.summary = ModelSummary(
            limits.context_length,
            limits.vocab_size,
            getattr(text_config, "hidden_size", 0),
            getattr(text_config, "num_hidden_layers", 0),
            is_converted(config),
        )

    def load(
        self, threshold: float, memory: int | None, folder: Path | None, modules: bool
    ) -> tuple[Model, GenerationSettings]:
        """As `OpenedModel.load`."""
        name = self._origin.name
        with _noting_warnings() as weight_warnings:
            model = self._checkpoint.model(self._origin.weights, threshold)
            complete_stop_tokens(model, self._hf_tokenizer)
        generation, origin = settings_of(model), self._unchanged_origin()

        reason = None if modules else why_not_native(model)
        if reason:
            message = f"{name} runs through transformers, which is slower: {reason}"
            warnings.warn(message, stacklevel=1)
        if reason or modules:
            return through_transformers(model, threshold, memory, folder), generation

        tokenizer = self.tokenizer
        # Prepared float32 weights would take four times the disk. Logits processors and other
        # tokenizers need transformers at every token.
        is_preparable = origin.weights != "float32" and generation.processors is None
        if not (is_preparable and isinstance(tokenizer, FastTokenizer) and origin.state):
            return native_over(model, name, threshold, memory, folder), generation

        fields = fingerprint_fields(identify(model, threshold, None), decoder_of(model).config)
        del fields["threshold"]
        prepared = PreparedModel(
            self.summary,
            tokenizer,
            *export(model),
            generation,
            fields,
            self._tokenizer_warnings,
            weight_warnings,
        )
        prepared = PreparedFolder().keep(prepared, origin)
        del model
        gc.collect()  # Its modules refer to each other, so only a collection frees their weights.
        return prepared.native_model(name, threshold, memory, folder), prepared.generation

    def _unchanged_origin(self) -> Origin:
        """The origin after loading. Raises if tokenizer and weights may be of two versions."""
        now = Origin.of(self._origin.name, self._origin.weights)
        if self._checkpoint.needs_download:  # Files were added, but a commit's files never change.
            is_same = Source.of(now.name).folder() == self._first_folder
        else:
            is_same = now == self._origin
        if not is_same:
            raise changed_error(now.name)
        return now


def native_over(
    model: PreTrainedModel, name: str, threshold: float, memory: int | None, folder: Path | None
) -> NativeModel:
    """A `NativeModel` that shares the loaded model's tensors, and is not kept for later runs."""
    return NativeModel(
        *export(model),
        name=name,
        threshold=threshold,
        fingerprint=lambda: fingerprint(identify(model, threshold, None), decoder_of(model).config),
        memory=memory,
        folder=folder,
    )


def through_transformers(
    model: PreTrainedModel, threshold: float, memory: int | None, folder: Path | None
) -> TransformersModel:
    if memory is not None:
        enable(model, threshold=threshold, memory=memory)
    state = enabled_state(decoder_of(model))
    if state.budget and folder:
        state.budget = replace(state.budget, folder=folder)
    layers = status(model).layers
    reasons = [layer.reason for layer in layers if layer.reason]
    if 0 < len(reasons) < len(layers):
        why = "; ".join(dict.fromkeys(reasons))
        message = f"{len(reasons)} of {len(layers)} layers use exact attention: {why}"
        warnings.warn(message, stacklevel=1)
    return TransformersModel(model)


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Yields a list that, after the block, holds Foveal's own warnings. All are still shown.

    Those about the folder of prepared models are left out, since they are true of this run only.
    """
    package = Path(foveal.__file__).parent
    messages: list[str] = []
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield messages
    finally:
        shown: dict[Any, Any] = {}
        for warning in caught:
            file = Path(warning.filename)
            if file.is_relative_to(package) and file.parent != package / "loading" / "prepared":
                messages.append(str(warning.message))
            place = warning.filename, warning.lineno
            warnings.warn_explicit(warning.message, warning.category, *place, registry=shown)
