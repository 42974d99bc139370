"""What is unknown, cut short or false is refused by name, before any weight is read."""

import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian, GGUFReader

import foveal
from foveal.errors import FovealError
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.gguf.header import read_header
from foveal.loading.opened import open_model

from helpers.gguf_files import GgufFile, refusal, varied


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.type", "adapter"),
        ("prism.hadamard.version", 1),
        ("llama.attn_logit_softcapping", 30.0),
        ("llama.pooling_type", 1),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", -1),
        ("llama.attention.head_count_kv", [2, 4]),
        ("llama.attention.head_count_kv", 3),
        ("llama.attention.head_count", 0),
        ("llama.attention.value_length", 8),
        ("llama.attention.head_dim", 8),
        ("llama.attention.layer_norm_rms_epsilon", float("nan")),
        ("llama.expert_count", 8),
        ("llama.vocab_size", 1000),
        ("llama.block_count", 2**31 - 1),
        ("llama.block_count", 1),
        ("llama.block_count", "2"),
        ("llama.context_length", None),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.rope.scaling.attn_factor", 0.9),
        ("general.sampling.top_p", 1.5),
        ("tokenizer.ggml.suppress_tokens", "a"),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
        ("tokenizer.ggml.add_space_prefix", True),
        ("tokenizer.ggml.add_cls_token", True),
        ("tokenizer.ggml.eos_token_id", 1024),
        ("tokenizer.ggml.token_type", [1, 1]),
        ("tokenizer.ggml.token_type", [9] * 1024),
        ("tokenizer.ggml.tokens", ["a"] * 1024),
        ("tokenizer.ggml.merges", ["no such"]),
    ],
    ids=lambda x: str(x)[:40],
)
def test_a_key(key, value, file, path):
    file.keys[key] = value
    if value is None:
        del file.keys[key]
    assert f"the key {key!r}" in refusal(file.write(path))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("tokenizer.ggml.pre", "falcon", "splitting rule 'falcon'"),
        ("tokenizer.ggml.model", "bert", "tokenizer model 'bert'"),
        ("tokenizer.ggml.add_bos_token", True, "bos_token_id' is missing"),
        ("llama.rope.scaling.type", "longrope", "'rope_factors_short.weight' is missing"),
        ("llama.feed_forward_length", 2**30, "ffn_gate.weight' is [64, 64], but the metadata"),
    ],
)
def test_what_a_key_names(key, value, cause, file, path):
    file.keys[key] = value
    assert cause in refusal(file.write(path))


def test_a_yarn_factor_with_two_meanings(file, path):
    scaling = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": 1.0}
    file.keys |= {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    assert "yarn_attn_factor' is 1.0" in refusal(file.write(path))


def test_an_architecture(file, path):
    file.architecture = "gemma3n"
    assert "the architecture 'gemma3n'" in refusal(file.write(path))


def test_granite_without_rope(words, path):
    file = GgufFile(varied("granite"), words)
    file.keys["granite.rope.scaling.finetuned"] = False
    assert "rope.scaling.finetuned' is False" in refusal(file.write(path))


def test_keys_that_change_nothing_are_accepted(file, path):
    file.keys |= {"general.tags": ["a"], "quantize.imatrix.file": "a", "publisher.version": 2}
    file.keys |= {"llama.attention.head_count_kv": [2, 2], "llama.expert_count": 0}
    file.keys["llama.pooling_type"] = 0
    assert Checkpoint(str(file.write(path))).config.num_key_value_heads == 2


def test_the_keys_of_ollamas_own_converter_are_read(file, path, words):
    file.keys |= {"llama.attention.head_dim": 16, "llama.attention.layer_norm_epsilon": 1e-5}
    for role in ("eos", "unknown", "seperator", "padding", "cls", "mask"):
        file.keys[f"tokenizer.ggml.add_{role}_token"] = False
    file.keys["tokenizer.ggml.eos_token_ids"] = [words.eos_token_id, 7]
    _, settings = open_model(str(file.write(path)), "rot8").load(0)
    assert sorted(settings.stop_tokens) == [words.eos_token_id, 7]


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.1.attn_sinks.weight", (np.ones(4, "f"), Type.F32), "is unknown in a llama"),
        ("blk.1.attn_q_norm.weight", (np.ones(16, "f"), Type.F32), "is unknown in a llama"),
        ("output.bias", (np.ones(1024, "f"), Type.F32), "is unknown in a llama"),
        ("blk.1.attn_v.weight", None, "is missing"),
        ("blk.1.attn_v.weight", (np.ones((64, 32), "f"), Type.F32), "is [64, 32], but"),
        ("blk.1.attn_v.weight", (np.ones((32, 66), "B"), Type.IQ2_XXS), "has the type IQ2_XXS"),
        ("blk.1.attn_v.weight", (np.ones((32, 64), "b"), Type.I8), "has the type I8"),
        ("rope_freqs.weight", (np.zeros(8, "f"), Type.F32), "must hold 8 positive numbers"),
        ("rope_factors_long.weight", (np.ones(8, "f"), Type.F32), "does not go with"),
    ],
)
def test_a_tensor(name, tensor, cause, file, path):
    file.tensors[name] = tensor
    if tensor is None:
        del file.tensors[name]
    assert f"the tensor {name!r} {cause}" in refusal(file.write(path))


def test_a_file_cut_anywhere(file, path):
    whole = file.write(path).read_bytes()
    data_start = min(tensor.offset for tensor in read_header(path).tensors)
    for size in (5, 20, *range(30, data_start, 997), data_start, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert "is truncated" in refusal(path)
    path.write_bytes(b"<html>")
    assert "is not a GGUF file" in refusal(path)
    path.write_bytes(whole + bytes(64))
    assert "is damaged" in refusal(path)


def test_another_version_or_byte_order(path):
    file = GgufFile(varied())
    assert "big-endian" in refusal(file.write(path, endianess=GGUFEndian.BIG))
    path.write_bytes(b"GGUF\1\0\0\0")
    assert "version 1" in refusal(path)


# The bytes that a number follows, how far after them it lies, its format, and a false value.
LIES = {
    "tensor count": (b"GGUF", 4, "Q", 2**60),
    "smaller tensor count": (b"GGUF", 4, "Q", 3),
    "key count": (b"GGUF", 12, "Q", 2**40),
    "key length": (b"GGUF", 20, "Q", 2**30),
    "value type": (b"llama.block_count", 0, "I", 77),
    "nested array": (b"ggml.tokens", 4, "I", 9),
    "string count": (b"ggml.tokens", 8, "Q", 2**27),
    "number count": (b"ggml.token_type", 8, "Q", 2**28),
    "dimensions": (b"token_embd.weight", 0, "I", 2**31),
    "row length": (b"token_embd.weight", 4, "Q", 48),
    "no rows": (b"token_embd.weight", 12, "Q", 0),
    "more rows": (b"token_embd.weight", 12, "Q", 2**62),
    "fewer rows": (b"token_embd.weight", 12, "Q", 512),
    "tensor type": (b"token_embd.weight", 20, "I", 8),
    "offset": (b"blk.1.attn_v.weight", 24, "Q", 0),
}


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("padding", [0, 2**32])  # In a large file, a false count may still fit.
def test_a_false_number_takes_little_memory(lie, padding, file, path):
    marker, distance, code, value = LIES[lie]
    data = bytearray(file.write(path).read_bytes())
    struct.pack_into(f"<{code}", data, data.index(marker) + len(marker) + distance, value)
    with path.open("wb") as stream:
        stream.write(data)
        stream.truncate(len(data) + padding)
    tracemalloc.start()
    try:
        with pytest.raises(FovealError, match="is damaged"):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
        path.unlink()


def test_a_type_number_that_no_table_has(file, path):
    data = bytearray(file.write(path).read_bytes())
    struct.pack_into("<I", data, data.index(b"token_embd.weight") + 37, 139)
    path.write_bytes(data)
    assert "'token_embd.weight' has the unknown type number 139" in refusal(path)


def test_a_header_reads_as_in_the_gguf_package(file, path):
    header, reader = read_header(file.write(path)), GGUFReader(path)
    theirs = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(x).tolist() for key, x in header.metadata.items()} == theirs
    found = [(x.name, x.type, x.read().tobytes()) for x in header.tensors]
    assert found == [(x.name, x.tensor_type, x.data.tobytes()) for x in reader.tensors]


def test_a_file_that_is_replaced_while_it_opens(file, path):
    checkpoint = Checkpoint(str(file.write(path)))
    file.write(path.with_name("new.gguf")).replace(path)
    with pytest.raises(FovealError, match="changed while it was read"):
        checkpoint.plain_model()


def test_a_folder_of_files_asks_for_one(file, path):
    with pytest.raises(FovealError, match=f"such as {file.write(path)}"):
        foveal.load(path.parent)
