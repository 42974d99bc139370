"""Converted models on the native blocks, against their PyTorch layers."""

import dataclasses

import numpy as np
import pytest
import torch

import foveal
from foveal.convert.converted import Recipe, learned
from foveal.convert.mixers import layers_of, twin
from foveal.convert.virtual_heads import add_virtual_heads, fold_virtual_heads
from foveal.formats import PREFIX
from foveal.hf.native.export import why_not_native
from foveal.host import tensorfile
from foveal.loading.weights import make_fast
from foveal.models.base import Span, Watch
from foveal.models.converted import ConvertedLayer

from helpers.layers import shaken
from helpers.models import assert_same, divergence, tiny, tokens
from helpers.native import exact_cache, logits_in_chunks, native

RECIPES = [
    Recipe("local", 150, 3, kept=[1]),
    Recipe("linear", 7, 2, kept=[0]),
    Recipe("hybrid", 7, 2, 2, kept=[2]),
    Recipe("orthros", 7, 2, kept=[1]),
]
each_form = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.form)


def converted(recipe, family="llama", weights=None, **changes):
    """With every added tensor away from its start, so that none can be left out unseen."""
    model = recipe.apply(tiny(family, num_hidden_layers=3, **changes))
    added = learned(model)
    norms = [x for name, x in model.named_parameters() if name.endswith("_norm.weight")]
    for tensor in [*added.values(), *norms]:
        tensor.data += 0.1 * torch.randn_like(tensor)
    return foveal.enable(make_fast(model, weights) if weights else model)


def text(length):
    return tokens(length)[0].tolist()


@each_form
@pytest.mark.parametrize(
    ("family", "changes"), [("qwen2", {}), ("qwen3", {}), ("granite", {"num_key_value_heads": 6})]
)
def test_logits_equal_those_of_the_pytorch_layers(recipe, family, changes):
    module, ids = converted(recipe, family, **changes), text(200)
    model = native(module)
    logits = logits_in_chunks(model, ids, [90, 200], exact_cache(model))
    torch.testing.assert_close(logits, module(torch.tensor([ids])).logits[0], atol=3e-4, rtol=0)


@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (1, 1), (5, 64), (129, 140)])
def test_any_window_and_first_tokens_equal_the_stock_model_under_a_mask(kernel, window, sinks):
    original, ids = tiny(), text(450)
    i, j = torch.arange(450)[:, None], torch.arange(450)
    mask = torch.where((j <= i) & ((i - j < window) | (j < sinks)), 0, -torch.inf)[None, None]
    model = native(foveal.enable(Recipe("local", window, sinks).apply(twin(original))))
    logits = logits_in_chunks(model, ids, [2, 135, 440, 441, 450], exact_cache(model))
    assert_same(logits, original(torch.tensor([ids]), attention_mask=mask).logits[0])


@each_form
def test_no_bit_depends_on_chunks_threads_or_neighbours(set_threads, recipe):
    module, ids = converted(recipe, weights="rot8"), text(700)
    model = native(module, threshold=0.01)
    set_threads(1)
    expected = logits_in_chunks(model, ids, [700])
    assert model.stats.exact < model.stats.visible  # The layer that stayed used its codes.
    assert divergence(expected[:50], module(torch.tensor([ids[:50]])).logits[0]) < 0.02

    set_threads(3)
    assert torch.equal(logits_in_chunks(model, ids, [1, 2, 8, 129, 511, 514, 699, 700]), expected)
    own, before, after = (model.new_cache() for _ in range(3))
    for start, stop, wanted in [(0, 200, 0), (200, 600, 1), (600, 690, 17), (690, 691, 1)]:
        spans = [Span(text(33), before, 2), Span(ids[start:stop], own, wanted), Span([7], after, 1)]
        logits = torch.from_numpy(model.forward(spans))
        assert torch.equal(logits[2:-1], expected[stop - wanted : stop])


@each_form
def test_drafts_stored_segments_and_borrowers_go_on_to_the_bit(recipe, tmp_path):
    model, ids = native(converted(recipe)), text(600)
    expected = logits_in_chunks(model, ids, [600])[590:]
    drafted, restored, borrower = (model.new_cache() for _ in range(3))
    for start, stop in [(0, 1), (1, 6), (6, 500), (500, 590)]:
        model.forward([Span([*ids[start:stop], 5, 6, 7], drafted, 4, is_tentative=True)])
        drafted.truncate(stop)
        tensorfile.write(tmp_path / "part", PREFIX, {}, drafted.export(start, stop), durable=False)
        with tensorfile.read(tmp_path / "part", PREFIX) as file:
            restored.restore(file, stop)
    borrower.borrow(drafted, 590, 600, 512)
    for cache in (drafted, restored, borrower):
        assert torch.equal(logits_in_chunks(model, ids[590:], [10], cache), expected)


@each_form
def test_an_overflow_widens_the_rows_and_writes_each_state_once(recipe):
    module = converted(dataclasses.replace(recipe, kept=()))
    heads = layers_of(module)[0].heads
    heads.v_proj.weight.data[0] *= 1e6
    heads.o_proj.weight.data[:, 0:48:16] /= 1e6
    ids, model = text(40), native(module)
    logits = logits_in_chunks(model, ids, [30, 40], cache := model.new_cache())
    assert cache.export(0, 40)["layers.0.values"].dtype == np.float32
    assert divergence(logits, module(torch.tensor([ids])).logits[0]) < 1e-4


@each_form
def test_a_budget_changes_no_bit(recipe, tmp_path):
    module, ids, stops = converted(recipe), text(1100), [700, 1099, 1100]
    held = native(module, 0.01, memory=600_000, folder=tmp_path)
    expected = logits_in_chunks(native(module, 0.01), ids, stops)
    assert torch.equal(logits_in_chunks(held, ids, stops, cache := held.new_cache()), expected)
    assert cache.index(recipe.kept[0]).paged is not None


def test_windows_on_the_originals_weights_equal_the_conversion_and_have_a_key_of_their_own():
    original, ids = tiny(), text(50)
    model = native(foveal.enable(Recipe("local", 7, 2).apply(twin(original))))
    whole = native(foveal.enable(original))
    local = whole.with_layers([ConvertedLayer(kind="softmax", window=7, first_tokens=2)] * 2)
    expected = logits_in_chunks(model, ids, [50])
    assert torch.equal(logits_in_chunks(local, ids, [50], whole.new_cache()), expected)
    assert local.fingerprint != whole.fingerprint


@pytest.mark.parametrize("form", ["local", "linear", "orthros"])
def test_heads_that_see_the_whole_text_report_the_originals_heaviest_keys(form):
    original, ids, found = tiny(), text(20), []
    for module in (Recipe(form, 20, 2).apply(twin(original)), original):
        model, watch = native(foveal.enable(module)), Watch(range(1, 15))
        model.forward([Span(ids, model.new_cache(), 2, watch=watch)])
        found.append(watch.found)
    assert np.array_equal(found[0]["key"], found[1]["key"])
    assert np.allclose(found[0]["weight"], found[1]["weight"], atol=1e-3)


def test_virtual_heads_are_native_once_folded():
    unfolded, ids = add_virtual_heads(tiny()), text(50)
    for layer in layers_of(unfolded):
        shaken(layer, 0.1).float()
    model = native(foveal.enable(fold_virtual_heads(unfolded)))
    logits = logits_in_chunks(model, ids, [49, 50], exact_cache(model))
    assert_same(logits, unfolded(torch.tensor([ids])).logits[0])
    assert "not by `foveal convert`" in why_not_native(foveal.enable(unfolded))


def test_a_layer_that_the_blocks_lack_is_named():
    module = converted(RECIPES[1])
    layers_of(module)[1].erase = False
    assert "LinearizedAttention has no native layer" in why_not_native(module)
