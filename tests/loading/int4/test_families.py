"""Each native family in int4."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import foveal
from foveal.hf.native.export import export
from foveal.loading.int4 import calibration
from foveal.loading.int4.matrices import Matrix, find_matrices
from foveal.loading.int4.model import round_to_int4
from foveal.loading.int4.probes import measure
from foveal.loading.int4.recipe import choose_formats
from foveal.loading.weights import load_plain, make_fast, reuse_rounding

from helpers.families import VARIANTS, varied
from helpers.models import divergence, tiny, tokens
from helpers.native import logits_in_chunks, native
from helpers.rounding import plainly_rounded


@pytest.fixture(scope="module")
def words(small_folder):
    return AutoTokenizer.from_pretrained(small_folder)


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 28)  # Longer than the windows.


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_runs_natively_and_is_closer_than_plain_rounding(words, tmp_path, variant):
    sizes = {"vocab_size": len(words), "initializer_range": 0.05}
    if VARIANTS[variant][0] == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = len(words)
    dense, ids = varied(variant, **sizes), tokens(40)
    dense.save_pretrained(tmp_path)
    model = foveal.enable(make_fast(load_plain(str(tmp_path)), "int4", words), threshold=0)
    logits, expected = logits_in_chunks(native(model), ids[0].tolist(), [9, 40]), dense(ids).logits
    plain = plainly_rounded(dense)(ids).logits
    assert divergence(logits, expected[0]) < divergence(plain, expected)

    weights = export(model)[1]
    large = [name for name in weights if "embed_tokens" in name or ".experts." in name]
    assert all(weights[name].format != "float32" for name in large if name.endswith("weight"))
    again = load_plain(str(tmp_path))
    reuse_rounding(again, weights, "int4")
    kept = export(foveal.enable(again))[1]
    assert all(np.array_equal(kept[name].data, x.data) for name, x in weights.items())


@pytest.mark.parametrize("variant", ["gemma3_text", "gemma 4 mixture", "lfm2_moe", "gpt_oss"])
def test_the_probes_compute_what_the_modules_do(variant):
    model, ids, seen = varied(variant).requires_grad_(False), tokens(8, batch=3), []
    model.model.layers[1].register_forward_hook(lambda _, __, out: seen.append(out.detach()))
    model(ids)
    found = find_matrices(model)
    measure(model, found, ids, lambda _: None)
    errors = (seen[1] - seen[0]).norm(dim=-1) / seen[0].norm(dim=-1)
    assert errors.median() < 0.05
    assert found["model.embed_tokens"][0].sensitivity > 0


def test_gates_stay_in_eight_bits():
    shapes = {"in_proj_a": (32, 2048), "shared_expert_gate": (1, 2048), "k_proj": (128, 2048)}
    matrices = [Matrix([name], name, torch.empty(shape)) for name, shape in shapes.items()]
    assert list(choose_formats(matrices).values()) == ["int8", "int8", "q4_k"]


def test_passages_fit_a_window_that_has_another_name(words):
    own = {"head_dim": ..., "num_key_value_heads": ..., "max_position_embeddings": ...}
    model = tiny("mpt", vocab_size=len(words), max_seq_len=16, **own).requires_grad_(False)
    round_to_int4(model, words)
    assert model.lm_head.label == "int4"
