"""`Watch`: each head's heaviest key, against the attention maps of transformers."""

import copy

import numpy as np
import pytest
import torch

import foveal
from foveal.models.base import Span, Watch

from helpers.families import varied
from helpers.models import tokens
from helpers.native import native

IDS, WANTED = tokens(700)[0].tolist(), 5


def watched(model, ids, keys, wanted=WANTED, first=600):
    cache, watch = model.new_cache(), Watch(keys)
    model.forward([Span(ids[:first], cache)])
    logits = model.forward([Span(ids[first:], cache, wanted, watch=watch)])
    return watch.found, logits


def attention_maps(model, ids):
    """[WANTED, layers, heads, keys]"""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    maps = model(torch.tensor([ids]), output_attentions=True).attentions
    return torch.cat(maps)[:, :, -WANTED:].permute(2, 0, 1, 3).numpy()


def sharp(family):
    """Heads that favour a few keys, as a trained model's do."""
    model = varied(family)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 3
    return model


@pytest.mark.parametrize(
    ("length", "threshold", "tolerance"), [(300, 0.01, 0.03), (700, 0, 0.03), (700, 0.01, 0.2)]
)
def test_each_head_names_its_heaviest_key_in_the_range(kernel, length, threshold, tolerance):
    dense, ids, keys = sharp("llama"), IDS[:length], range(21, length - 37)
    maps = attention_maps(dense, ids)
    found, _ = watched(native(foveal.enable(dense), threshold), ids, keys, first=length - 20)
    heaviest = maps[..., keys.start : keys.stop].max(-1)
    promised = heaviest > 1.5 * threshold
    named = np.take_along_axis(maps, found["key"][..., None].astype(int), -1)[..., 0]

    assert promised.mean() > 0.5
    assert np.isin(found["key"][promised], keys).all()
    np.testing.assert_allclose(named[promised], heaviest[promised], rtol=tolerance)
    np.testing.assert_allclose(found["weight"][promised], heaviest[promised], rtol=tolerance)


@pytest.mark.parametrize("threshold", [0, 0.01])
def test_watching_changes_no_bit_and_depends_on_no_chunk_thread_or_budget(
    set_threads, tmp_path, threshold
):
    enabled, keys = foveal.enable(sharp("llama")), range(9, 650)
    model, paged = (native(enabled, threshold, memory=x, folder=tmp_path) for x in (None, 400_000))
    set_threads(1)
    found, logits = watched(model, IDS, keys, wanted=20)
    assert np.array_equal(logits, model.forward([Span(IDS, model.new_cache(), 20)]))
    set_threads(3)
    assert np.array_equal(watched(model, IDS, keys, wanted=1, first=699)[0], found[-1:])
    assert np.array_equal(watched(paged, IDS, keys, wanted=20)[0], found)


def test_windows_and_an_empty_range_name_nothing():
    dense = varied("gemma2")
    model = native(foveal.enable(dense), 0.0)
    is_full = [kind == "full_attention" for kind in dense.config.layer_types]
    assert set(is_full) == {True, False}
    found, _ = watched(model, IDS, range(700))
    assert (found["weight"] > 0).all((0, 2)).tolist() == is_full
    assert (found["weight"] > 0).any((0, 2)).tolist() == is_full
    assert not watched(model, IDS, range(0))[0]["weight"].any()


def test_a_window_is_watched_up_to_its_own_length_whatever_the_pass():
    dense = varied("gemma2")
    layer, window = dense.config.layer_types.index("sliding_attention"), dense.config.sliding_window
    ids = IDS[: window + 3]
    found, _ = watched(native(foveal.enable(dense)), ids, range(5), wanted=6, first=2)
    assert (found["weight"][:, layer] > 0).all(1).tolist() == [True] * 3 + [False] * 3
