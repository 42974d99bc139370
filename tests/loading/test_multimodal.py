"""A multimodal checkpoint's text model runs natively, and its towers still work."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma4AudioConfig

import foveal
from foveal.hf.engine.model import TransformersModel
from foveal.loading.int4 import calibration
from foveal.loading.opened import open_model
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.loading.weights import load_plain, make_fast
from foveal.models.native import NativeModel

from helpers.models import divergence
from helpers.native import record_native_runs
from helpers.wrappers import FIRST_WORD, WHOLE, WRAPPERS, with_image, wrapped

IDS = torch.arange(5, 45)[None]  # Those of the `logits` fixture.
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True}
GREEDY |= {"return_dict_in_generate": True}


def generated(model, **inputs):
    return torch.stack(model.generate(**inputs, **GREEDY).logits)


@pytest.fixture
def save(small_folder, tmp_path):
    def save(name):
        words = AutoTokenizer.from_pretrained(small_folder)
        model = wrapped(name, len(words))
        model.to(torch.bfloat16).save_pretrained(tmp_path / name)
        words.save_pretrained(tmp_path / name)
        dense = type(model).from_pretrained(tmp_path / name, dtype=torch.float32)
        return tmp_path / name, dense

    return save


@pytest.mark.parametrize("name", WRAPPERS)
def test_generate_runs_natively_and_equals_transformers(reload, monkeypatch, name):
    dense = wrapped(name)
    model, runs = reload(dense), record_native_runs(monkeypatch)
    assert (type(model).__name__ == type(dense).__name__) == (name in WHOLE)
    assert foveal.status(model).unfused_reason is None
    ids = torch.randint(FIRST_WORD, 128, (2, 40))  # Longer than the windows.
    padded = {"attention_mask": (torch.arange(40) >= torch.tensor([[0], [9]])).long()}
    for inputs in ({"input_ids": ids[:1]}, {"input_ids": ids, **padded}):
        runs.clear()
        expected = generated(dense, **inputs)
        torch.testing.assert_close(generated(model, **inputs), expected, atol=3e-4, rtol=0)
        assert runs == [dense.config.text_config.num_hidden_layers] * 4


@pytest.mark.filterwarnings("ignore:Foveal is using exact attention")
@pytest.mark.parametrize("name", WHOLE)
def test_a_call_with_an_image_equals_transformers(reload, monkeypatch, name):
    dense, inputs = wrapped(name), with_image(name)
    model, runs = reload(dense), record_native_runs(monkeypatch)
    expected = dense(**inputs).logits
    other = dense(**inputs | {"pixel_values": torch.rand_like(inputs["pixel_values"])}).logits
    assert (other - expected).abs().max() > 0.01
    torch.testing.assert_close(model(**inputs).logits, expected, atol=3e-4, rtol=0)
    runs.clear()
    steps = generated(dense, **inputs)
    torch.testing.assert_close(generated(model, **inputs), steps, atol=3e-4, rtol=0)
    assert len(runs) >= 3  # Only the prompt may need the modules.
    assert divergence(reload(dense, weights="rot8")(**inputs).logits, expected) < 0.03


@pytest.mark.filterwarnings("ignore:Foveal is using exact attention")
def test_images_see_each_other_in_windows_that_span_the_context(reload):
    dense, inputs = wrapped("gemma4", sliding_window=8192), with_image("gemma4")
    expected = dense(**inputs).logits
    torch.testing.assert_close(reload(dense)(**inputs).logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_text_model_alone_is_prepared(save, logits, loads, name):
    folder, dense = save(name)
    first = logits(folder)
    model, _ = open_model(str(folder), "rot8").load(0)
    assert (type(model), len(loads)) == (NativeModel, 1)
    np.testing.assert_array_equal(logits(model), first)
    assert 0 < divergence(torch.from_numpy(first)[None], dense(IDS).logits) < 0.03
    names = PreparedFolder().find_weights(Origin.of(str(folder), "rot8"))
    assert not [x for x in names if "vision" in x or "visual" in x or "modal" in x]
    assert model.fingerprint == TransformersModel(foveal.load(folder, threshold=0)).fingerprint
    foveal.Session(folder, cache=False).ask("Why?", max_new_tokens=2)
    assert len(loads) == 2  # The second was that of `foveal.load`.


def test_a_towers_buffers_are_widened_without_a_blank_text_model(tmp_path, monkeypatch):
    config = wrapped("gemma4").config
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "output_proj_dims": 32}
    config.audio_config = Gemma4AudioConfig(num_hidden_layers=1, **sizes)
    dense = AutoModelForCausalLM.from_config(config)
    expected = {name: x.clone() for name, x in dense.named_non_persistent_buffers()}
    dense.to(torch.bfloat16).save_pretrained(tmp_path)
    model = load_plain(str(tmp_path), "auto")
    assert model.model.audio_tower.layers[0].self_attn.softcap.dtype == torch.bfloat16
    monkeypatch.setattr(type(model), "_from_config", None)
    make_fast(model, "rot8")
    assert all(torch.equal(model.get_buffer(name), x) for name, x in expected.items())


@pytest.mark.parametrize("name", ["gemma4", "mistral3"])
def test_int4_is_the_same_whichever_run_rounded_it(save, logits, monkeypatch, name):
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 24)
    (folder, dense), inputs = save(name), with_image(name)
    first = foveal.load(folder, weights="int4", threshold=0)
    assert foveal.status(first).weights == "int4"
    expected = first(**inputs).logits
    assert divergence(expected, dense(**inputs).logits) < 0.5
    monkeypatch.delattr("foveal.loading.int4.model.round_to_int4")
    for _ in ("from the kept weights", "from the prepared model"):
        later = foveal.load(folder, weights="int4", threshold=0)
        assert torch.equal(later(**inputs).logits, expected)
        np.testing.assert_allclose(logits(folder, "int4"), first(IDS).logits[0], atol=1e-4)
