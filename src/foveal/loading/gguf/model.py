"""Opens a GGUF as a transformers model and its tokenizer."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, TokenizersBackend

from foveal.hf.packed.install import install_weights
from foveal.host.weights import Weight
from foveal.loading.gguf.config import generation_config, model_config
from foveal.loading.gguf.support import architecture_of, read_supported
from foveal.loading.gguf.tensors import match_tensors
from foveal.loading.gguf.vocabulary import build_tokenizer, special_ids
from foveal.loading.weight_choice import AS_STORED
from foveal.progress import BYTES, Step

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class GgufModel:
    """Making one reads only the headers, and checks that they describe a whole model."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._contents = read_supported(paths)
        _, self._architecture = architecture_of(self._contents)
        self.config = model_config(self._contents)
        self._generation = generation_config(self._contents)
        tokens = special_ids(self._contents, self._architecture)
        self.config.update(tokens)
        self._generation.update(**tokens)
        self._groups, self._zero_biases = match_tensors(self._contents, self._blank())

    def tokenizer(self) -> TokenizersBackend:
        return build_tokenizer(self._contents, self._architecture)

    def load(self, dequantize: bool) -> PreTrainedModel:
        """Reads one tensor at a time. Matrices keep their stored types, or become float32."""
        model, label = self._blank(), "float32" if dequantize else AS_STORED
        _restore_buffers(model.model)
        total = sum(match.nbytes for group in self._groups for match in group)
        with Step("Reading the weights", total, BYTES) as step:
            for group in self._groups:
                weights = {k: x for match in group for k, x in match.read(dequantize).items()}
                if _EMBEDDING in weights and self.config.tie_word_embeddings:
                    weights[_HEAD] = weights[_EMBEDDING]
                install_weights(model, weights, label)
                step.advance(sum(match.nbytes for match in group))
        for name, shape in self._zero_biases.items():
            zeros = Weight("float32", shape, np.zeros(shape, np.float32))
            install_weights(model, {name: zeros}, label)
        model.generation_config = copy.deepcopy(self._generation)
        loaded: PreTrainedModel = model.eval().requires_grad_(False)
        return loaded

    def _blank(self) -> Any:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.float32)


def _restore_buffers(decoder: Any) -> None:
    """Those that follow from the config, which the meta device has left without values."""
    if decoder.rotary_emb is not None:
        decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
    for table in decoder.children():
        if hasattr(table, "scalar_embed_scale"):
            table.embed_scale = torch.tensor(table.scalar_embed_scale, dtype=torch.float32)
