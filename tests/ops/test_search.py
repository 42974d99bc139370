import math

import pytest
import torch

import foveal

from helpers.tensors import gaussian, true_scores

pytestmark = pytest.mark.usefixtures("kernel")


@pytest.mark.parametrize("size", [1e-22, 1.0, 1e17, 1e25])
@pytest.mark.parametrize(("length", "dim"), [(1, 64), (128, 80), (1000, 64), (300, 256)])
def test_finds_exactly_the_keys_in_range(size, length, dim):
    query, keys, values = gaussian(2, 6, 2, queries=5, length=length, dim=dim)
    query, keys = query * size, keys * size
    index = foveal.KVIndex(keys, values, cache_dtype=torch.float32)
    scores = true_scores(query, keys)
    for quantile in (0.0, 0.5, 0.99, 1.0):
        edge = scores.quantile(quantile, interpolation="nearest").item()
        for min_score in (edge - 1e-10 * abs(edge), edge + 1e-10 * abs(edge)):
            assert torch.equal(index.search(query, min_score), scores >= min_score)


def test_a_tie_is_a_hit():
    query, keys, values = (tensor.round() for tensor in gaussian(length=600))
    scores = true_scores(query, keys)
    assert (scores == 20).any()
    assert torch.equal(foveal.KVIndex(keys, values).search(query, 20), scores >= 20)


@pytest.mark.parametrize("min_score", [-math.inf, 10.0, math.inf])
def test_hidden_keys_are_never_hits(min_score):
    query, keys, values = gaussian(batch=2, length=600)
    key_mask = torch.arange(600) >= torch.tensor([[0], [140]])
    keys[1, :, :100] = math.nan
    hits = foveal.KVIndex(keys, values).search(query, min_score, key_mask=key_mask)
    expected = (true_scores(query, keys.half()) >= min_score) & key_mask[:, None, None]
    assert torch.equal(hits, expected)


def test_empty_index():
    query, keys, values = gaussian(length=0)
    assert foveal.KVIndex(keys, values).search(query, 0).shape == (1, 4, 3, 0)
