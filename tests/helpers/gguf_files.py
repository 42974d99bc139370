"""Writes tiny models as GGUF files, as llama.cpp's converter would, and checks how they open."""

import copy
import json
import re

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import foveal
from foveal.errors import FovealError
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.models.base import Span
from foveal.models.native import NativeModel

from helpers import families
from helpers.gguf_layouts import architecture_of, model_keys, stored_tensors, stored_vector
from helpers.models import assert_same, divergence

IDS = torch.arange(5, 45)[None]  # Longer than the tiny models' windows.
_NOT_ROUNDED = "ffn_gate_inp|conv1d|conv.conv|ssm_norm|ssm_[ad]$|bias$"
# The `gguf` package cannot round to these. Here is where each block has its float16 scales.
_SCALE_OFFSETS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
}


def varied(family="llama", **changes):
    """A tiny model in which no two norms or biases are alike, with widths that fit blocks of 32."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return families.varied(family, **{"vocab_size": 1024, **sizes, **changes})


class GgufFile:
    """Edit `keys` and `tensors`, then `write`. `reference` is the model with the stored values.

    types: a type's name, or a function from a matrix's name in the file to one
    """

    def __init__(self, model, tokenizer=None, types="F32"):
        self.reference = copy.deepcopy(model)
        self.architecture = architecture_of(model.config)
        self.keys = {f"{self.architecture}.{key}": x for key, x in model_keys(model).items()}
        self.keys |= tokenizer_keys(tokenizer) if tokenizer else {}
        self.tensors = {}  # By name: the blocks, and their type.
        choose = types if callable(types) else lambda name: types
        sources = self.reference.state_dict()
        for name, source, places in stored_tensors(model):
            values = sources[source].numpy().reshape(-1)
            if places.ndim == 1 or re.search(_NOT_ROUNDED, name):
                self.add(name, stored_vector(source, values[places], self.architecture))
                continue
            kind = Type[choose(name)]
            self.tensors[name] = (blocks := _rounded(values[places], kind)), kind
            values[places] = gguf.dequantize(blocks, kind)
        if self.architecture == "gemma4":
            turns = model.model.rotary_emb.full_attention_inv_freq > 0
            self.add("rope_freqs.weight", np.where(turns, 1, 1e30))

    def add(self, name, values):
        self.tensors[name] = np.asarray(values, np.float32), Type.F32

    def write(self, path, **options):
        """`options` are those of `gguf.GGUFWriter`. Returns the first file."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, (blocks, kind) in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(blocks), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        first = writer.format_shard_names(path)[0]
        writer.close()
        return first


def assert_runs_as(path, reference):
    expected = reference(IDS).logits
    assert_same(Checkpoint(str(path)).plain_model()(IDS).logits, expected)
    model = foveal.load(path, threshold=0)
    assert foveal.status(model).unfused_reason is None
    assert _drift(model(IDS).logits[0], expected[0]) < 5e-3
    native, _ = open_model(str(path), "rot8").load(0)
    assert isinstance(native, NativeModel)
    logits = np.array(native.forward([Span(IDS[0].tolist(), native.new_cache(), IDS.shape[1])]))
    assert _drift(torch.from_numpy(logits), expected[0]) < 5e-3
    return model


def _drift(logits, expected):
    """Without the worst few tokens, which rounding may send to another expert."""
    return np.mean(sorted(map(divergence, logits, expected))[:-4])


def refusal(path):
    with pytest.raises(FovealError) as caught:
        open_model(str(path), "rot8")
    message = str(caught.value)
    assert message.startswith(f"cannot open the model {path}: ")
    assert "\n" not in message
    return message


def tokenizer_keys(tokenizer, pre="gpt-2"):
    """For a byte-level BPE tokenizer of transformers."""
    kinds = {token: 3 if x.special else 4 for token, x in tokenizer.added_tokens_decoder.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))),
        "tokenizer.ggml.token_type": [kinds.get(token, 1) for token in range(len(tokenizer))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.padding_token_id": tokenizer.pad_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _rounded(values, kind):
    """Blocks that hold the values, or random blocks whose weights are about as large."""
    if kind.name not in _SCALE_OFFSETS:
        return gguf.quantize(np.ascontiguousarray(values), kind).copy()
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (values.size // weights, size), dtype=torch.uint8).numpy()
    scales = blocks.view(np.float16)
    columns = [offset // 2 for offset in _SCALE_OFFSETS[kind.name]]
    scales[:, columns] = 1
    if len(columns) == 2:  # An offset of half the levels centres the weights.
        scales[:, columns[1]] = (2 ** int(kind.name[1]) - 1) / 2
    scales[:, columns] *= values.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*values.shape[:-1], -1)
