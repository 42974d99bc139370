"""A GGUF computes what its dequantised weights compute in transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import foveal
from foveal.errors import FovealError
from foveal.loading.opened import open_model

from helpers.gguf_files import IDS, GgufFile, assert_runs_as, varied
from helpers.models import assert_same

TYPES = [
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_keeps_its_values(kind, words, path):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 1}
    file = GgufFile(varied(**sizes, initializer_range=0.06), words, kind)
    model = assert_runs_as(file.write(path), file.reference)
    torch.testing.assert_close(model.state_dict(), file.reference.state_dict(), atol=0, rtol=0)


def test_weights_stay_packed_unless_float32_is_asked_for(file, path):
    file.write(path)
    packed, plain = foveal.load(path), foveal.load(path, weights="float32")
    assert (foveal.status(packed).weights, foveal.status(plain).weights) == ("gguf", "float32")
    held = sum(x.nbytes for x in (*packed.parameters(), *packed.buffers()))
    assert held < path.stat().st_size < sum(x.nbytes for x in plain.parameters()) / 4
    assert packed.name_or_path == str(path)
    assert not any(x.requires_grad for x in (*packed.parameters(), *plain.parameters()))
    for refused in (foveal.load, foveal.Session):
        with pytest.raises(FovealError, match="never rounded again"):
            refused(path, weights="int4")


def test_a_saved_model_opens_in_transformers(words, path, tmp_path):
    file = GgufFile(varied("granitemoe", tie_word_embeddings=True), words, "Q5_1")
    file.keys["general.sampling.top_k"] = 20
    foveal.load(file.write(path)).save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same(saved(IDS).logits, file.reference(IDS).logits)


def test_experts_can_be_offloaded(words, path):
    GgufFile(varied("granitemoe"), words, "Q4_0").write(path)
    assert torch.equal(foveal.load(path, experts="25%")(IDS).logits, foveal.load(path)(IDS).logits)


def test_a_bias_that_is_left_out_is_zero(words, path):
    model = varied(attention_bias=True)
    model.model.layers[1].self_attn.o_proj.bias.zero_()
    file = GgufFile(model, words)
    del file.tensors["blk.1.attn_output.bias"]
    assert_runs_as(file.write(path), file.reference)


def test_a_file_without_a_vocabulary_takes_token_ids(path):
    file = GgufFile(varied())
    model = foveal.load(file.write(path), weights="float32", threshold=0, cache_dtype=torch.float32)
    assert_same(model(IDS).logits, file.reference(IDS).logits)


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 2048}
SHORT, LONG = np.linspace(1, 2, 8), np.linspace(1.5, 9, 8)
# The original's parameters, and the file's keys under rope.scaling.
SCALINGS = {
    "linear": ({"rope_type": "linear", "factor": 4.0}, {"type": "linear", "factor": 4.0}),
    "none": ({}, {"type": "none", "factor": 4.0}),
    "yarn": (YARN, YARN_KEYS),
    "stated yarn": (YARN, YARN_KEYS | {"yarn_attn_factor": 1.138629}),
    "deepseek's yarn": (YARN, YARN_KEYS | {"yarn_attn_factor": 0.878249}),
    "other yarn": (
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN_KEYS | {"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0, "yarn_truncate": False},
    ),
    "llama3": (LLAMA3 | {"original_max_position_embeddings": 8192}, {}),
    "other divisors": (LLAMA3 | {"original_max_position_embeddings": 64}, {}),
    "longrope": (
        {"rope_type": "longrope", "short_factor": SHORT.tolist(), "long_factor": LONG.tolist()}
        | {"original_max_position_embeddings": 32, "attention_factor": 1.25},
        {"type": "longrope", "original_context_length": 32, "attn_factor": 1.25},
    ),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_rope_scaling(name, words, path):
    parameters, keys = SCALINGS[name]
    parameters = {"rope_type": "default", "rope_theta": 5e4, **parameters}
    file = GgufFile(varied(rope_parameters=parameters, max_position_embeddings=16384), words)
    file.keys |= {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    if parameters["rope_type"] == "llama3":
        unscaled = 5e4 ** -(torch.arange(8) / 8)
        file.add("rope_freqs.weight", unscaled / file.reference.model.rotary_emb.inv_freq)
    elif name == "longrope":
        file.add("rope_factors_short.weight", SHORT)
        file.add("rope_factors_long.weight", LONG)
    model = assert_runs_as(file.write(path), file.reference)
    assert (model.config.rope_parameters["rope_type"] == "llama3") == (name == "llama3")
    for last in (20, 16000):  # Slow frequencies show only at far positions.
        arguments = torch.zeros(1), torch.tensor([[last]])
        expected = file.reference.model.rotary_emb(*arguments)
        torch.testing.assert_close(model.model.rotary_emb(*arguments), expected, atol=5e-3, rtol=0)


def test_sampling_settings_come_from_the_file(file, path):
    recommended = {"top_k": 20, "top_p": 0.8, "temp": 0.7, "penalty_repeat": 1.1, "mirostat": 0}
    file.keys |= {f"general.sampling.{key}": value for key, value in recommended.items()}
    _, settings = open_model(str(file.write(path)), "rot8").load(0)
    assert (settings.top_k, settings.top_p, settings.repetition_penalty) == (20, 0.8, 1.1)
