"""A model that several sessions can share."""

import os
import threading
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

from foveal.engine.engine import Engine
from foveal.errors import FovealError
from foveal.loading.engine import start_engine
from foveal.loading.opened import open_model
from foveal.settings import (
    DEFAULT_THRESHOLD,
    DEFAULT_WEIGHTS,
    WeightChoice,
    check_threshold,
    memory_size,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from foveal.loading.module import LoadedModule

AnyModel: TypeAlias = "str | os.PathLike[str] | SharedModel | PreTrainedModel"
CacheChoice: TypeAlias = bool | str | os.PathLike[str]

DEFAULTS = {
    "tokenizer": None,
    "weights": DEFAULT_WEIGHTS,
    "threshold": DEFAULT_THRESHOLD,
    "cache": True,
    "memory": None,
}


class SharedModel:
    """One copy of a model's weights, with its engine and caches, for any sessions on any threads.

    It takes a name or folder, whose weights load on first use, or a transformers model. `cache` is
    False to skip the prefix store, or a folder to keep it in. The rest are as for `foveal.load`.
    """

    def __init__(
        self,
        name_or_model: "str | os.PathLike[str] | PreTrainedModel",
        *,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        weights: WeightChoice = DEFAULT_WEIGHTS,
        threshold: float = DEFAULT_THRESHOLD,
        cache: CacheChoice = True,
        memory: int | str | None = None,
    ) -> None:
        check_threshold(threshold)
        self.threshold, self.cache, self.memory = threshold, cache, memory_size(memory)
        self._source, self._given_tokenizer, self._given_weights = name_or_model, tokenizer, weights
        self._module: LoadedModule | None = None
        self._engine: Engine | None = None
        self._version: tuple[object, ...] = ()
        self._lock = threading.Lock()
        if isinstance(name_or_model, str | os.PathLike):
            if tokenizer is not None:
                raise FovealError("tokenizer= is for a loaded model; a named one brings its own")
            self.opened = open_model(os.fspath(name_or_model), weights)
        else:
            from foveal.loading import module  # Whoever has such a model has imported torch.

            self._module = module.LoadedModule(name_or_model, tokenizer)
            self.opened = self._module.open()
        self.name, self.weights = self.opened.name, self.opened.weights
        self.is_converted = self.opened.is_converted
        if self._module:
            self._check_has(_given(weights=weights))  # A mistake must not leave it enabled.
            self._module.enable(threshold, self.memory)
            self.threshold, self.memory = self._module.threshold, self._module.memory
            self._check_has(_given(threshold=threshold, memory=memory))

    @property
    def context_length(self) -> int | None:
        """The model's window, in tokens."""
        return self.opened.context_length

    @property
    def can_reason(self) -> bool:
        return self.opened.can_reason

    def load(self) -> "SharedModel":
        """Loads the weights now, instead of at the first question. Returns the model."""
        _ = self.engine
        return self

    @property
    def engine(self) -> Engine:
        """Started on first use, and again if a transformers model was edited since."""
        with self._lock:
            cache, version = self.cache, self._module.version() if self._module else ()
            if self._engine is None or version != self._version:
                if self._module:
                    self.threshold, self.memory = self._module.threshold, self._module.memory
                    cache = False if self._module.has_hooks else cache
                self._engine = start_engine(self.opened, self.threshold, cache, memory=self.memory)
                self._version = version
            return self._engine

    def changed(self, model: "AnyModel | None", **options: Any) -> "SharedModel":
        """Another model, or this one with other options. A name inherits those not given."""
        if model is None and all(self._has(*option) for option in options.items()):
            return self
        inherited: dict[str, Any] = {} if isinstance(model, SharedModel) else {"cache": self.cache}
        if model is None:
            model, inherited["tokenizer"] = self._source, self._given_tokenizer
        if isinstance(model, str | os.PathLike):
            inherited |= {"weights": self._given_weights, "threshold": self.threshold}
            inherited |= {"memory": self.memory}
        other = shared(model, **inherited | options)
        other._check_has(options)
        return other

    def _has(self, name: str, value: Any) -> bool:
        if name == "weights":
            return value in (self.weights, None if self._module else self._given_weights)
        if name == "tokenizer":
            return value is self._given_tokenizer
        return bool((memory_size(value) if name == "memory" else value) == getattr(self, name))

    def _check_has(self, options: dict[str, Any]) -> None:
        """Refuses options that it is too late for."""
        for name, value in options.items():
            if not self._has(name, value):
                raise FovealError(
                    f"{self.name} is already loaded, so its {name} cannot be set here; "
                    f"give {name}= where the model is loaded"
                )


# Each of these keeps its transformers model and tokenizer alive, so their ids stay theirs.
_around_modules: WeakValueDictionary[tuple[object, ...], SharedModel] = WeakValueDictionary()
_around_modules_lock = threading.Lock()


def shared(model: AnyModel, **options: Any) -> SharedModel:
    """The `SharedModel` of a session. Those that get one transformers model share it too."""
    if isinstance(model, str | os.PathLike):
        return SharedModel(model, **options)
    if not isinstance(model, SharedModel):
        key = id(model), id(options.get("tokenizer")), options.get("cache", True)
        with _around_modules_lock:
            found = _around_modules.get(key) or SharedModel(model, **options)
            model = _around_modules[key] = found
    model._check_has(_given(**options))
    return model


def _given(**options: Any) -> dict[str, Any]:
    """A signature cannot tell an argument at its default from none."""
    return {name: value for name, value in options.items() if value != DEFAULTS[name]}
