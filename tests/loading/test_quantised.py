"""Checkpoints in MXFP4 and FP8, against transformers' own dequantisation."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.quantizers import AutoQuantizationConfig

import foveal
from foveal.errors import FovealError
from foveal.hf.identity import identify
from foveal.hf.packed.install import packed_weights
from foveal.loading.int4 import calibration
from foveal.loading.weights import load_plain

from helpers.families import varied
from helpers.models import divergence
from helpers.wrappers import wrapped

IDS = torch.arange(5, 45)[None]  # Those of the `logits` fixture.
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 24)


@pytest.fixture
def save(small_folder, tmp_path):
    """Saves a model with each tensor replaced by those that `store` gives for it."""

    def save(model, store, **settings):
        model.to(torch.bfloat16).save_pretrained(tmp_path)
        AutoTokenizer.from_pretrained(small_folder).save_pretrained(tmp_path)
        edit(tmp_path, lambda old: {k: x for pair in old.items() for k, x in store(*pair).items()})
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"quantization_config": settings})
        )
        return tmp_path

    return save


def edit(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def in_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}
    count, inputs, outputs = tensor.shape
    shape = count, outputs, inputs // 32
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(120, 124, shape, dtype=torch.uint8),
    }


def in_fp8(tile):
    def store(name, tensor):
        if not re.search(r"model\.layers.*_proj\.weight", name) or "vis" in name:
            return {name: tensor}
        grid = [size // tile for size in tensor.shape] if tile else []
        scales = torch.rand(grid) / 500 + 1e-3
        tiled = torch.kron(scales, torch.ones(tile, tile)) if tile else scales
        levels = (tensor / tiled).clamp(-448, 448).to(torch.float8_e4m3fn)
        inputs = {} if tile else {name.replace("weight", "activation_scale"): torch.tensor(0.5)}
        return {name: levels, f"{name}_scale_inv": scales, **inputs}

    return store


@pytest.fixture
def mxfp4(save):
    return save(varied("gpt_oss", vocab_size=1024), in_mxfp4, quant_method="mxfp4")


def dequantised(folder, auto=AutoModelForCausalLM):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings = AutoQuantizationConfig.from_dict(config | {"dequantize": True})
    return auto.from_pretrained(folder, dtype=torch.float32, quantization_config=settings).float()


def assert_same_weights(model, dense, pattern=""):
    state, expected = model.state_dict(), dense.state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[name], x) for name, x in expected.items() if pattern in name)


def test_mxfp4_in_float32_is_what_transformers_gives(mxfp4):
    model, dense = foveal.load(mxfp4, weights="float32", threshold=0), dequantised(mxfp4)
    assert_same_weights(model, dense)
    assert foveal.status(model).unfused_reason is None
    assert divergence(model(IDS).logits, dense(IDS).logits) < 1e-4


@pytest.mark.parametrize("weights", ["rot8", "int4"])
def test_mxfp4_experts_keep_their_blocks(mxfp4, logits, loads, weights):
    model, dense = foveal.load(mxfp4, weights=weights, threshold=0), dequantised(mxfp4)
    assert_same_weights(model, dense, ".experts.")
    assert packed_weights(model)[f"{EXPERTS}.3.down_proj.weight"].format == "mxfp4"
    assert (foveal.status(model).weights, foveal.status(model).unfused_reason) == (weights, None)
    expected = model(IDS).logits
    assert divergence(expected, dense(IDS).logits) < (0.03 if weights == "rot8" else 0.5)
    for _ in ("cold", "warm"):
        np.testing.assert_allclose(logits(mxfp4, weights), expected[0], atol=1e-4)
    assert len(loads) == 2

    offloaded = foveal.load(mxfp4, weights=weights, threshold=0, experts="30%")
    assert torch.equal(offloaded(IDS).logits, expected)
    assert identify(offloaded, 0.0, None) == identify(model, 0.0, None)
    offloaded.save_pretrained(mxfp4 / "saved")
    assert_same_weights(AutoModelForCausalLM.from_pretrained(mxfp4 / "saved"), model)


FP8 = {
    "a scale for each matrix": (lambda: wrapped("mistral3", 1024), None),
    "tiles": (lambda: varied("qwen3", vocab_size=1024), 32),
    "experts in a wrapper": (lambda: wrapped("qwen3_5_moe", 1024), 32),
}


@pytest.mark.parametrize("kind", FP8)
def test_fp8_is_rounded_as_its_dequantised_weights_would_be(save, kind):
    make, tile = FP8[kind]
    scheme = {"activation_scheme": "dynamic" if tile else "static"}
    folder = save(
        make(), in_fp8(tile), quant_method="fp8", weight_block_size=tile and [tile] * 2, **scheme
    )
    dense = dequantised(folder, AutoModelForCausalLM if tile else AutoModelForImageTextToText)
    assert_same_weights(foveal.load(folder, weights="float32"), dense)
    stored = load_plain(str(folder), "auto").get_decoder().layers[1].self_attn.o_proj.weight
    assert stored.dtype == torch.float8_e4m3fn

    dense.save_pretrained(folder / "floats")
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "floats")
    for weights in ("rot8", "int4"):
        model, expected = (foveal.load(x, weights=weights) for x in (folder, folder / "floats"))
        assert foveal.status(model).unfused_reason is None
        if "experts" in kind or weights == "int4":  # Some of what they read is then in 16 bits.
            theirs = divergence(expected(IDS).logits, dense(IDS).logits)
            assert divergence(model(IDS).logits, dense(IDS).logits) < 1.5 * theirs
        else:
            assert_same_weights(model, expected)


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


def test_a_missing_scale_is_named(save):
    folder = save(varied("qwen3"), in_fp8(32), quant_method="fp8")
    edit(folder, without("model.layers.1.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(FovealError, match=r"lacks model.layers.1.mlp.up_proj.weight_scale_inv"):
        foveal.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "lacks 1 tensors, such as .*down_proj_scales"),
        (lambda x: x[:, 1:].clone(), "mismatched"),
        (lambda x: x.short(), "down_proj_scales is torch.int16"),
    ],
)
def test_blocks_that_do_not_fit_are_named(mxfp4, change, message):
    name = f"{EXPERTS}.down_proj_scales"
    edit(mxfp4, (lambda x: x | {name: change(x[name])}) if change else without(name))
    with pytest.raises(FovealError, match=message):
        foveal.load(mxfp4)


@pytest.mark.parametrize("method", ["mxfp4", "gptq", "compressed-tensors"])
def test_other_quantisations_are_refused(save, method):
    folder = save(varied(), lambda name, x: {name: x}, quant_method=method)
    with pytest.raises(FovealError, match="already quantised"):
        foveal.load(folder)
