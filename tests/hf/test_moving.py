"""A cache saved with one instruction set's kernels, and loaded with another's."""

from itertools import permutations

import pytest
import torch

import foveal
from foveal.ops.native import lib

from helpers.models import divergence, tiny, tokens


@pytest.fixture
def use_kernel():
    before = lib.kernel()
    yield lib.use_kernel
    lib.use_kernel(before)


@pytest.mark.parametrize("weights", ["float32", "int8", "rot8"])
@pytest.mark.parametrize(("writer", "reader"), list(permutations(lib.available_kernels(), 2)))
def test_a_cache_moves_between_kernels(use_kernel, tmp_path, weights, writer, reader):
    tiny().save_pretrained(tmp_path)
    ids, path = tokens(710), tmp_path / "cache"
    use_kernel(writer)
    model = foveal.load(tmp_path, weights=weights)
    cache = foveal.Cache(model)
    model(ids[:, :700], cache=cache)
    cache.save(path)
    codes = cache.layers[1].index._storage.codes[:5].clone()
    expected = model(ids[:, 700:], cache=cache).logits

    use_kernel(reader)
    model = foveal.load(tmp_path, weights=weights)  # Rounds the weights afresh.
    cache = foveal.Cache.load(path, model)
    assert torch.equal(cache.layers[1].index._storage.codes[:5], codes)
    limit = 1e-2 if weights == "rot8" else 1e-3  # Kernels round its inputs differently.
    assert divergence(model(ids[:, 700:], cache=cache).logits, expected) < limit
