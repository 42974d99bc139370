"""Scaled tables and each kind of experts, packed, against transformers with the same values."""

import copy
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import foveal
from foveal.errors import FovealError
from foveal.hf.identity import identify
from foveal.hf.native.bridge import use_native_blocks
from foveal.hf.native.export import export
from foveal.hf.packed.install import install_weights, packed_weights
from foveal.host.weights import Weight
from foveal.memory import offload_experts

from helpers.blocks import random_weight
from helpers.families import varied
from helpers.models import divergence, tokens
from helpers.native import logits_in_chunks, native, record_native_runs

MIXTURES = ["gemma 4 mixture", "lfm2_moe", "gpt_oss"]
KINDS = ["gemma3_text", "gemma4_text", *MIXTURES]
EXPERTS = "model.layers.0.mlp.experts"


def given(variant, format):
    """A float32 model and all its weights, with the tables and the experts in `format`."""
    dense, weights = varied(variant, tie_word_embeddings=True, intermediate_size=64), {}

    def add(name, tensor):
        if tensor.ndim == 2 and re.search(r"embed_tokens|\.experts\.", name):
            weights[name], values = random_weight(format, tuple(tensor.shape), 0.1, len(weights))
            tensor.copy_(torch.from_numpy(values))
        else:
            weights[name] = Weight("float32", tuple(tensor.shape), tensor.contiguous().numpy())

    for name, tensor in dense.state_dict().items():
        path, _, key = name.rpartition(".")
        if not path.endswith(".experts"):
            add(name, tensor)
            continue
        kind = "bias" if key.endswith("bias") else "weight"
        for number, own in enumerate(tensor):
            own = own.T if variant == "gpt_oss" and kind == "weight" else own
            if key.startswith("down"):
                add(f"{path}.{number}.down_proj.{kind}", own)
                continue
            gate, up = (own[::2], own[1::2]) if variant == "gpt_oss" else own.chunk(2)
            add(f"{path}.{number}.gate_proj.{kind}", gate)
            add(f"{path}.{number}.up_proj.{kind}", up)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return dense, weights


def installed(dense, weights):
    with torch.device("meta"):
        model = type(dense)(copy.deepcopy(dense.config)).eval()
    model.model.rotary_emb = copy.deepcopy(dense.model.rotary_emb)
    install_weights(model, weights, "mix")
    use_native_blocks(model)
    return foveal.enable(model, threshold=0)


@pytest.mark.parametrize("format", ["float32", "bfloat16", "q8_0"])
@pytest.mark.parametrize("variant", KINDS)
def test_every_path_agrees_with_transformers(monkeypatch, variant, format):
    dense, weights = given(variant, format)
    model, ids, runs = installed(dense, weights), tokens(30), record_native_runs(monkeypatch)
    expected, bound = dense(ids).logits[0], 2e-3 if format == "q8_0" else 1e-5
    assert divergence(model(ids).logits[0], expected) < bound
    assert runs
    assert divergence(logits_in_chunks(native(model), ids[0].tolist(), [9, 30]), expected) < bound
    exported = export(model)[1]
    assert exported["lm_head.weight"] is exported["model.embed_tokens.weight"]

    assert divergence(foveal.disable(model)(ids).logits[0], expected) < bound
    state = model.state_dict()
    assert state.keys() == dense.state_dict().keys()
    assert all(torch.equal(state[name], x) for name, x in dense.state_dict().items())
    again = packed_weights(model)
    assert bool(again) == (format != "float32")
    assert all(np.array_equal(x.data, weights[name].data) for name, x in again.items())


def gradient(model, ids):
    with torch.enable_grad():
        rows = model.get_input_embeddings()(ids).requires_grad_()
        return torch.autograd.grad(model(inputs_embeds=rows).logits.square().mean(), rows)[0]


@pytest.mark.parametrize("variant", MIXTURES)
def test_experts_in_memory_and_in_a_file(tmp_path, monkeypatch, variant):
    dense, weights = given(variant, "q8_0")
    model, ids = installed(dense, weights), tokens(20)
    natively, identity = model(ids).logits, identify(model, 0.0, None)
    by_module = model(ids, output_hidden_states=True).logits
    expected = gradient(dense, ids)
    torch.testing.assert_close(
        gradient(model, ids), expected, atol=1e-3 * expected.abs().max(), rtol=0
    )

    traffic, runs = offload_experts(model, "40%"), record_native_runs(monkeypatch)
    assert torch.equal(model(ids).logits, natively)
    assert runs
    assert traffic.misses > 0
    assert torch.equal(model(ids, output_hidden_states=True).logits, by_module)
    assert identify(model, 0.0, None) == identity
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(saved[name], x) for name, x in dense.state_dict().items())


def test_a_bias_is_part_of_the_identity():
    dense, weights = given("gpt_oss", "q8_0")
    before = identify(installed(dense, weights), 0.0, None)
    weights[f"{EXPERTS}.1.up_proj.bias"].data[3] += 1
    assert identify(installed(dense, weights), 0.0, None) != before


def test_biases_that_do_not_fit_are_named():
    dense, weights = given("gpt_oss", "q8_0")
    weights[f"{EXPERTS}.1.up_proj.bias"] = weights[f"{EXPERTS}.1.down_proj.bias"]
    with pytest.raises(FovealError, match=r"1.up_proj.bias is \[96\], but the config says \[64\]"):
        installed(dense, weights)
    with pytest.raises(FovealError, match=r"0\.down_proj\.bias is missing"):
        installed(dense, {k: x for k, x in weights.items() if not re.search("experts.*bias", k)})


def test_experts_with_another_function_leave_the_blocks():
    model = installed(*given("lfm2_moe", "float32"))
    model.model.layers[1].feed_forward.experts.act_fn = torch.relu
    assert "another activation" in foveal.status(model).unfused_reason
