"""Each format must always round the same tensors alike: saved caches hold their checksums."""

import shutil
import zlib

import numpy as np
import pytest
import torch

import foveal
from foveal.errors import FovealError
from foveal.hf.identity import identify
from foveal.hf.native.export import export
from foveal.host.digest import digest

from helpers.caches import filled
from helpers.families import varied
from helpers.models import divergence, tokens
from helpers.wrappers import WRAPPERS, wrapped

# From `load_fast` and `identify` of commit 91d4dcc. Never take them from a later one.
RELEASED = {
    "gemma2": "7d9e4195d68ae35b",
    "gemma3_text": "749d26823453e95c",
    "gemma4_text": "0998c57895818390",
    "gemma4_unified_text": "09f473c9fb4b2106",
    "gemma 4 mixture": "64d81038d6510324",
    "gpt_oss": "0a164838ff91d710",
    "granitemoe": "a6ac07424d1607aa",
    "granitemoehybrid": "ed191c2a2c1bd7eb",
    "lfm2": "cda87e56d0f93423",
    "lfm2_moe": "f0076c747b353e0f",
    "llama": "a7c1e7b51bfb00f0",
    "olmo2": "369a37d67ac38d9a",
    "phi3": "0ae6fea998d518e2",
    "qwen3_5_moe_text": "7d09b3af8c5996f6",
    "qwen3_5_text": "0e393af50d48737a",
    "qwen3_moe": "b48b567e2decd92a",
    "gemma3": "d01957e895916bab",
    "gemma4": "6a8ac93b304e17d9",
    "gemma4_unified": "54075b5e1eefe94e",
    "qwen3_5_moe": "8bd1c56805f476af",
}
ROTATED = {
    "llama": "c74eb8c20922b224",
    "gemma 4 mixture": "1ebcefbe342d3a61",
    "gpt_oss": "0089f596744939a9",
    "lfm2_moe": "4a959bbe4a6a8054",
}
UNROUNDED_EXPERTS = ["gemma 4 mixture", "gpt_oss", "lfm2_moe"]


def save_fixed(name, folder, dtype="bfloat16"):
    """Its values are the same on any machine, and exact in each type."""
    tied = {} if name in ("gpt_oss", "qwen3_5_moe_text") else {"tie_word_embeddings": True}
    model = wrapped(name) if name in WRAPPERS else varied(name, **tied)
    for key, tensor in sorted(model.state_dict().items()):
        bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw(tensor.numel())
        tensor.copy_(torch.from_numpy((bits % 255 / 512) - 0.25).view(tensor.shape))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return model


def weights_digest(model):
    identity = identify(model, 0.0, None)
    return digest([identity[key] for key in ("weight_format", "tensors", "head")])[:16]


@pytest.mark.parametrize("name", RELEASED)
def test_the_weights_have_the_released_checksums(tmp_path, name):
    save_fixed(name, tmp_path)
    model = foveal.load(tmp_path, weights="int8")
    assert weights_digest(model) == RELEASED[name]
    weights = export(model)[1]
    large = [x for key, x in weights.items() if "embed_tokens" in key or ".experts." in key]
    assert {x.format for x in large if len(x.shape) == 2} <= {"int8", "bfloat16"}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", UNROUNDED_EXPERTS)
def test_unrounded_experts_keep_their_type_and_values_also_in_a_file(tmp_path, name, dtype):
    original, ids = save_fixed(name, tmp_path, dtype).state_dict(), tokens(20)
    model, offloaded = (
        foveal.load(tmp_path, weights="int8"),
        foveal.load(tmp_path, weights="int8", experts="40%"),
    )
    assert weights_digest(model) == weights_digest(offloaded) == RELEASED[name]
    assert torch.equal(model(ids).logits, offloaded(ids).logits)
    weights = export(model)[1]
    assert {x.format for k, x in weights.items() if k.endswith(".0.up_proj.weight")} == {dtype}
    state = offloaded.state_dict()
    assert all(torch.equal(state[k], x.float()) for k, x in original.items() if ".experts." in k)


@pytest.mark.parametrize("name", ROTATED)
def test_rot8_keeps_its_checksums_and_rounds_tables_and_experts(tmp_path, name):
    save_fixed(name, tmp_path)
    model = foveal.load(tmp_path)
    assert weights_digest(model) == ROTATED[name]
    large = [
        x for key, x in export(model)[1].items() if "embed_tokens" in key or ".experts." in key
    ]
    assert {x.format for x in large if len(x.shape) == 2} == {"rot8"}


def with_int8_cache(name, tmp_path, ids):
    folder, path = tmp_path / "model", tmp_path / "cache.safetensors"
    save_fixed(name, folder)
    old = foveal.load(folder, weights="int8")
    filled(old, ids).save(path)
    return folder, path, foveal.load(folder)


@pytest.mark.parametrize("name", ["gemma 4 mixture", "gemma3"])
def test_the_default_weights_take_the_int8_cache_of_their_checkpoint(tmp_path, name):
    ids = tokens(30)
    _, path, model = with_int8_cache(name, tmp_path, ids[:, :25])
    logits = model(ids[:, 25:], cache=foveal.Cache.load(path, model)).logits
    assert divergence(logits, model(ids).logits[:, 25:]) < 0.01


def test_the_checkpoint_is_found_from_another_working_folder(tmp_path, monkeypatch):
    folder, path, _ = with_int8_cache("llama", tmp_path, tokens(25))
    monkeypatch.chdir(tmp_path)
    model = foveal.load(f"./{folder.name}")
    monkeypatch.chdir(folder)
    assert foveal.Cache.load(path, model).get_seq_length() == 25


def test_they_take_no_other_int8_cache(tmp_path, monkeypatch):
    folder, path, model = with_int8_cache("llama", tmp_path, tokens(25))
    with pytest.raises(FovealError, match=r"its threshold is 0\.01, not 0\.02"):
        foveal.Cache.load(path, foveal.load(folder, threshold=0.02))
    edited = foveal.load(folder)
    edited.get_decoder().norm.weight[0] += 1
    with pytest.raises(FovealError, match="weight format is int8, not rot8"):
        foveal.Cache.load(path, edited)
    varied("llama").save_pretrained(tmp_path / "other")
    with pytest.raises(FovealError, match="made with other weights"):
        foveal.Cache.load(path, foveal.load(tmp_path / "other"))
    shutil.rmtree(folder)
    with pytest.raises(FovealError, match="weight format is int8, not rot8"):
        foveal.Cache.load(path, model)
