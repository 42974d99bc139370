"""Opens a checkpoint or a GGUF as a transformers model, with one clear line for each failure."""

import copy
import os
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from foveal.errors import FovealError
from foveal.hf.enable import enable
from foveal.hf.identity import RELOAD
from foveal.hf.native.bridge import warn_of_unknown_options
from foveal.hf.state import decoder_of
from foveal.hf.stop_tokens import complete_stop_tokens
from foveal.hf.tokenizer import checkpoint_tokenizer
from foveal.host.weights import ROUNDED_FORMATS
from foveal.loading import room
from foveal.loading.gguf.names import model_names
from foveal.loading.gguf.source import GgufSource, explained
from foveal.loading.hub.download import NotListedError, download_checkpoint
from foveal.loading.hub.receipts import recording
from foveal.loading.limits import PromptLimits, context_length_of
from foveal.loading.multimodal import auto_class
from foveal.loading.names import full_name, suggestion
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.loading.quantised import is_refused
from foveal.loading.source import NoRoomError, Source, is_model_file
from foveal.loading.weight_choice import AS_STORED, choose_weights
from foveal.loading.weights import load_plain, make_fast, reuse_rounding
from foveal.ops.checks import check_cache_dtype
from foveal.settings import (
    DEFAULT_THRESHOLD,
    DEFAULT_WEIGHTS,
    WeightChoice,
    check_threshold,
    memory_size,
)

if TYPE_CHECKING:
    from foveal.loading.gguf.model import GgufModel


class Checkpoint:
    """The configuration and tokenizer load at once, so that a prompt is checked before weights."""

    def __init__(self, name: str) -> None:
        name = full_name(name)
        self.name, self.needs_download = name, False
        self._gguf: GgufModel | None = None
        if source := GgufSource.of(name):
            self._open_gguf(source)
        else:
            self._open_checkpoint()
        self.config.name_or_path = name

    def _open_gguf(self, source: GgufSource) -> None:
        from foveal.loading.gguf.model import GgufModel  # Other models need no `gguf` package.

        paths = source.fetch(self.name)
        with explained(self.name):
            self._gguf = GgufModel(paths)
        self.config = self._gguf.config

    def _open_checkpoint(self) -> None:
        name = self.name
        try:
            _check_location(name)
        except OSError as error:
            raise FovealError(f"cannot open the model {name}: {error.strerror}") from error
        # A model in the Hub's cache opens from there: a stalled network would hang each request.
        source = Source.of(name)
        downloaded = source.downloaded_folder()
        self.needs_download = source.is_hub and downloaded is None
        self._location = str(downloaded or name)
        with self._explained("configuration"), self._recording():
            self.config = AutoConfig.from_pretrained(self._location, trust_remote_code=False)
        masked = type(self.config) in AutoModelForMaskedLM._model_mapping
        encoder = masked and not getattr(self.config, "is_decoder", True)
        if auto_class(self.config) is None or encoder or self.config.is_encoder_decoder:
            raise FovealError(f"{name} is a {self.config.model_type}, not a causal language model")
        if is_refused(self.config):
            raise FovealError(f"{name} is already quantised; give the original model")

    @property
    def is_gguf(self) -> bool:
        return self._gguf is not None

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model was made for, or None if it has no such limit."""
        return context_length_of(self.config.get_text_config(decoder=True))

    @property
    def limits(self) -> PromptLimits:
        vocab_size = int(self.config.get_text_config(decoder=True).vocab_size)
        return PromptLimits(self.name, self.context_length, vocab_size)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._explained("tokenizer"), self._recording():
            if self._gguf:
                return self._gguf.tokenizer()
            return checkpoint_tokenizer(self._location, self.config)

    def model(
        self,
        weights: str,
        threshold: float,
        cache_dtype: torch.dtype | None = None,
        memory: int | str | None = None,
        experts: int | str | None = None,
    ) -> PreTrainedModel:
        """The enabled model. The arguments are those of `load`."""
        weights = choose_weights(self.name, weights)
        check_threshold(threshold)
        check_cache_dtype(cache_dtype)
        memory = memory_size(memory)
        offload = None
        if experts is not None:
            from foveal.memory.experts import offload_plan  # Its package imports every method.

            offload = offload_plan(experts)
        if offload and weights == "float32":
            raise FovealError("float32 experts cannot be offloaded; use weights='rot8' or 'int4'")
        # Rounding to int4 takes minutes, so the result of an earlier run is used if there is one.
        origin = Origin.of(self.name, weights) if weights == "int4" else None
        rounded = PreparedFolder().find_weights(origin) if origin else None
        tokenizer = self.tokenizer() if origin and not rounded else None
        if not rounded and not offload:
            self._check_room(weights)
        # It also takes gradients, which a caller's inference mode would forbid.
        with self._explained("weights"), torch.inference_mode(False):
            model = self._named(self._load(float32=weights == "float32"))
            if rounded:
                reuse_rounding(model, rounded, weights, offload)
            else:
                make_fast(model, weights, tokenizer, offload, origin)
        if weights == "rot8":
            source = Source.of(self._location)  # The working folder may change.
            location = self._location if source.is_hub else str(source.root)
            vars(decoder_of(model))[RELOAD] = partial(_reload, location, experts)
        return enable(model, threshold=threshold, cache_dtype=cache_dtype, memory=memory)

    def plain_model(self) -> PreTrainedModel:
        """The unmodified model, in float32. Of a GGUF, that is its dequantised weights."""
        self._check_room("float32")
        with self._explained("weights"):
            return self._named(self._load(float32=True))

    def _check_room(self, weights: str) -> None:
        """Before the weights are downloaded or read."""
        state = (GgufSource.of(self.name) or Source.of(self.name)).state() or {"files": {}}
        size = sum(stamp[0] for stamp in state["files"].values() if stamp)
        if not self.needs_download and room.is_plainly_small(size):
            return
        if weights == AS_STORED:
            room.check_gguf(self.name, size)
            return
        with self._explained("configuration"), torch.device("meta"):
            blank = auto_class(self.config).from_config(copy.deepcopy(self.config))
        is_wide = self.config.dtype in (None, torch.float32) and not self._gguf
        is_quantised = getattr(self.config, "quantization_config", None) is not None
        parameters = blank.num_parameters()
        if is_quantised and weights in ROUNDED_FORMATS:  # MXFP4 experts keep their 4 bits.
            parameters //= 2
        room.check_first_run(self.name, parameters, weights, is_wide and weights == "float32")

    def _recording(self) -> AbstractContextManager[None]:
        """For a call in which transformers may download."""
        if not self.needs_download:
            return nullcontext()
        return recording(Source.of(self.name).root, is_model_file)

    def _load(self, float32: bool) -> PreTrainedModel:
        if self._gguf:
            return self._gguf.load(dequantize=float32)
        if self.needs_download:
            with suppress(NotListedError):  # Offline, transformers may still find all it needs.
                download_checkpoint(self.name)
        # In the checkpoint's own type, tensors map its file and take no memory until they are read.
        with self._recording():
            return load_plain(self._location, torch.float32 if float32 else "auto")

    def _named(self, model: PreTrainedModel) -> PreTrainedModel:
        """Gives the model the user's name for it, in place of its snapshot's path."""
        model.name_or_path = model.config.name_or_path = self.name
        return model

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        """Turns any failure to load that part of the model into a one-line `FovealError`."""
        if self._gguf:
            with explained(self.name):
                yield
            return
        try:
            yield
        except NoRoomError:
            raise
        except Exception as error:  # The hub, JSON, tokenizers and safetensors share no base.
            if "gguf" in self.name.lower() and Source.of(self.name).is_hub:
                raise FovealError(
                    f"cannot open {self.name} as a transformers model; if it is a repository of "
                    f"GGUF files, choose one, as in {self.name}:Q4_K_M"
                ) from error
            detail = textwrap.shorten(str(error), 300) or type(error).__name__
            if (
                part == "configuration"
                and isinstance(error, OSError)
                and not Path(self.name).exists()
            ):
                raise FovealError(
                    f"cannot find the model {self.name}: it is not a folder, and Hugging Face did "
                    f"not give it; check the name, the connection and, if it is gated, your login"
                    + suggestion(self.name)
                ) from error
            raise FovealError(f"cannot load the {part} of {self.name}: {detail}") from error


def _reload(location: str, experts: int | str | None, weights: str) -> PreTrainedModel:
    return Checkpoint(location).model(weights, DEFAULT_THRESHOLD, experts=experts)


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    weights: WeightChoice = DEFAULT_WEIGHTS,
    threshold: float = DEFAULT_THRESHOLD,
    cache_dtype: torch.dtype | None = None,
    memory: int | str | None = None,
    experts: int | str | None = None,
) -> PreTrainedModel:
    """Opens a causal LM in the fastest set-up for this CPU, enabled and frozen.

    "rot8" and "int8" weights are rounded a tensor at a time while loading, with no calibration.
    "int4" is smaller, and takes minutes to round the first time; "float32" keeps the originals. A
    GGUF keeps its own types, unless `weights` is "float32". `experts` is a budget for
    `foveal.memory.offload_experts`, applied while loading. The other options are those of `enable`.
    `generate` stops at every end token that the checkpoint names, in its configs, its tokenizer or
    its chat template.
    """
    checkpoint = Checkpoint(os.fspath(name_or_folder))
    model, tokenizer = checkpoint.model(weights, threshold, cache_dtype, memory, experts), None
    with suppress(FovealError):  # A model that is given token ids needs none.
        tokenizer = checkpoint.tokenizer()
    complete_stop_tokens(model, tokenizer)
    warn_of_unknown_options(model)
    return model


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The transformers tokenizer of any model that `load` opens, with its chat template."""
    return Checkpoint(os.fspath(name_or_folder)).tokenizer()


def _check_location(name: str) -> None:
    path = Path(name)
    if not name.strip():
        raise FovealError("the model's name is empty")
    if path.is_file():
        raise FovealError(
            f"{name} is a file, but not a GGUF; give the model's folder or its Hugging Face name"
        )
    if path.is_dir() and not (path / "config.json").exists():
        from foveal.convert.converted import CHECKPOINT

        if files := model_names(file.name for file in path.iterdir()):
            raise FovealError(f"{name} holds GGUF files; give one, such as {path / files[0]}")
        if (path / CHECKPOINT).exists():
            raise FovealError(f"{name} is unfinished; run the same `foveal convert` again")
        raise FovealError(f"{name} holds no config.json, so it is not a transformers model")
