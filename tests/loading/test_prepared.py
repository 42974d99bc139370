"""A prepared model is the model that transformers would have loaded."""

import gc
import json
import shutil
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, ByT5Tokenizer, PreTrainedTokenizerFast

import foveal
from foveal import progress
from foveal.hf.engine.model import TransformersModel
from foveal.host.digest import digest
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.models.families import FAMILIES
from foveal.models.native import NativeModel
from foveal.text.chat import encode_chat

from helpers.families import varied
from helpers.models import divergence

IDS = torch.arange(5, 45)[None]


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def dense_logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")(IDS).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_later_runs_give_the_first_runs_bits(small_folder, tmp_path, family, logits, loads):
    folder = shutil.copytree(small_folder, tmp_path / "source")  # For its tokenizer.
    varied(family, tie_word_embeddings=family != "llama").save_pretrained(folder)
    first = logits(folder)
    np.testing.assert_array_equal(logits(folder), first)
    assert len(loads) == 1
    assert 0 < divergence(torch.from_numpy(first)[None], dense_logits(folder)) < 0.03
    bridged = foveal.load(folder, threshold=0)(IDS).logits[0]
    np.testing.assert_allclose(first, bridged, atol=1e-4)


def test_later_runs_have_the_same_settings_tokens_and_warnings(source, loads):
    change_json(source / "generation_config.json", do_sample=True, top_k=7, eos_token_id=[9, 8])
    tensors = load_file(source / "model.safetensors") | {"value_head.weight": torch.ones(1)}
    save_file(tensors, source / "model.safetensors")

    def run():
        with warnings.catch_warnings(record=True, action="always") as caught:
            opened = open_model(str(source), "rot8")
            model, settings = opened.load(0.02)
        sizes = opened.context_length, opened.vocab_size, opened.hidden_size, opened.num_layers
        ids = encode_chat(opened.tokenizer, [("user", "Why <end>?")])
        return settings, [str(w.message) for w in caught], sizes, ids, model.traits

    first = settings, [warning], *_ = run()
    assert (run(), len(loads)) == (first, 1)
    assert (settings.top_k, settings.stop_tokens) == (7, (9, 8, 2))
    assert "value_head.weight" in warning


@pytest.mark.parametrize("merge", [("a", "b"), ("a", " "), ("#version", "b")])
def test_later_runs_have_the_same_tokenizer(source, merge):
    vocab = {piece: i for i, piece in enumerate(["c", *merge, "".join(merge), "cc"])}
    backend = Tokenizer(models.BPE(vocab | {"a": vocab.get("a", 5)}, [merge, ("c", "c")]))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(source)
    first = open_model(str(source), "rot8")
    first.load(0)
    later = open_model(str(source), "rot8").tokenizer.definition
    assert Tokenizer.from_str(later).to_str() == first.tokenizer.definition


def test_the_fingerprint_is_that_of_the_released_store(tmp_path, small_folder, loads):
    fixtures = Path(__file__).parents[1] / "fixtures" / "v1"
    folder = shutil.copytree(small_folder, tmp_path / "model")
    shutil.copytree(fixtures / "model", folder, dirs_exist_ok=True)
    [key] = {file.name[:32] for file in (fixtures / "prefixes-v1").iterdir()}
    at_zero = open_model(str(folder), "int8").load(0)[0].fingerprint
    assert digest([open_model(str(folder), "int8").load(0.01)[0].fingerprint, False]) == key
    assert len(loads) == 1
    assert (
        at_zero == TransformersModel(foveal.load(folder, weights="int8", threshold=0)).fingerprint
    )


def test_the_first_run_reports_progress_and_frees_the_loaded_model(source, monkeypatch):
    modules, reports, load = [], [], Checkpoint.model

    def watched(*args, **kwargs):
        model = load(*args, **kwargs)
        modules.append(weakref.ref(model.lm_head.packed))
        return model

    monkeypatch.setattr(Checkpoint, "model", watched)
    with progress.listening(lambda step: step.is_over and reports.append(step)):
        model, _ = open_model(str(source), "rot8").load(0)
    assert isinstance(model, NativeModel)
    assert [module() for module in modules] == [None]
    assert [x.name for x in reports if x.done == x.total] == [
        "Loading the weights",
        "Rounding the weights",
        "Saving the weights",
    ]


def test_tied_weights_are_stored_once_and_all_are_aligned(save_tiny, prepared, logits):
    logits(save_tiny(tie_word_embeddings=True))
    [manifest] = prepared.glob("*/model.json")
    layout = json.loads(manifest.read_text())["contents"]["layout"]
    assert len(layout["arrays"]) == len(layout["names"]) - 1
    assert all(array["offset"] % 64 == 0 for array in layout["arrays"])


def test_any_path_to_a_folder_finds_its_prepared_model(source, loads, logits, monkeypatch):
    logits(source)
    monkeypatch.chdir(source)
    assert open_model(".", "rot8").load(0)[0].traits.name == "."
    assert len(loads) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", ["float32", "rare setting", "other tokenizer"])
def test_some_native_models_are_not_prepared(source, prepared, logits, case):
    if case == "rare setting":
        change_json(source / "generation_config.json", no_repeat_ngram_size=3)
    if case == "other tokenizer":
        (source / "tokenizer.json").unlink()
        ByT5Tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(source)
    weights = "float32" if case == "float32" else "rot8"
    model, _ = open_model(str(source), weights).load(0)
    gc.collect()
    assert isinstance(model, NativeModel)
    assert not prepared.exists()
    error = divergence(torch.from_numpy(logits(model))[None], dense_logits(source))
    assert error < (1e-4 if case == "float32" else 0.03)
    loaded = foveal.load(source, weights=weights, threshold=0)
    assert model.fingerprint == TransformersModel(loaded).fingerprint


def test_another_family_says_once_why_it_runs_through_transformers(save_tiny, prepared):
    opened = open_model(str(save_tiny("olmo")), "rot8")
    with pytest.warns(UserWarning, match="runs through transformers.*: .*olmo") as caught:
        model, _ = opened.load(0)
    assert (type(model), len(caught), prepared.exists()) == (TransformersModel, 1, False)


@pytest.mark.filterwarnings("error::UserWarning")
def test_modules_are_given_on_request_even_if_the_model_is_prepared(source, logits):
    expected = logits(source)
    model, _ = open_model(str(source), "rot8").load(0, modules=True)
    assert isinstance(model, TransformersModel)
    np.testing.assert_allclose(logits(model), expected, atol=1e-4)
