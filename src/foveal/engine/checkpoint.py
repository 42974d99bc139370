"""Opening a model by name or folder, with one clear line for each way that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from foveal.errors import FovealError
from foveal.hf.model import enable


class Checkpoint:
    """The configuration and tokenizer load at once, so that a prompt is checked before weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        _check_location(name)
        with self._explained("configuration"):
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        causal = type(self.config) in AutoModelForCausalLM._model_mapping
        if not causal or self.config.is_encoder_decoder:
            raise FovealError(f"{name} is a {self.config.model_type}, not a causal language model")

    @property
    def window(self) -> int | None:
        """The most tokens that the model was made to read."""
        text = self.config.get_text_config(decoder=True)
        window: int | None = getattr(text, "max_position_embeddings", None)
        rope = getattr(text, "rope_parameters", None) or {}
        if window and rope.get("rope_type") == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings", window)
            window = max(window, int(original * rope["factor"]))
        return window

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._explained("tokenizer"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
        return tokenizer

    def model(self, threshold: float) -> PreTrainedModel:
        # float32 whatever the checkpoint holds: most CPUs emulate bfloat16, several times slower.
        with self._explained("weights"):
            model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.float32, trust_remote_code=False
            )
        return enable(model, threshold=threshold)

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub, JSON, tokenizers and safetensors share no base.
            if "gguf" in self.name.lower():
                raise _gguf_error(self.name) from error
            detail = next(iter(str(error).strip().splitlines()), type(error).__name__)
            if (
                part == "configuration"
                and isinstance(error, OSError)
                and not Path(self.name).exists()
            ):
                raise FovealError(
                    f"cannot find the model {self.name}: it is not a folder, and Hugging Face did "
                    f"not give it; check the name, the connection and, if it is gated, your login"
                ) from error
            raise FovealError(f"cannot load the {part} of {self.name}: {detail}") from error


def _gguf_error(name: str) -> FovealError:
    return FovealError(
        f"{name} is a GGUF model, which Foveal does not read; "
        f"give the original transformers model, by its Hugging Face name or its folder"
    )


def _check_location(name: str) -> None:
    path = Path(name)
    if not name.strip():
        raise FovealError("the model's name is empty")
    if path.suffix.lower() == ".gguf":
        raise _gguf_error(name)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                raise _gguf_error(name)
        raise FovealError(f"{name} is a file; give the model's folder or its Hugging Face name")
    if path.is_dir() and not (path / "config.json").exists():
        if any(path.glob("*.gguf")):
            raise _gguf_error(name)
        raise FovealError(f"{name} holds no config.json, so it is not a transformers model")
