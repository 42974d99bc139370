"""The promise of test_recall.py under soft caps, attention sinks and wide heads."""

import random

import pytest
import torch

import foveal
from foveal.errors import FovealError
from foveal.ops.attend import attend

from helpers.tensors import brute_force, check_promise, gaussian


@pytest.mark.parametrize("seed", range(16))
def test_gaussian_inputs_under_any_rules(kernel, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    kv_heads = pick([1, 1, 2])
    heads = kv_heads * pick([1, 3, 8])
    query, keys, values = gaussian(
        heads=heads,
        kv_heads=kv_heads,
        queries=pick([1, 5]),
        length=pick([641, 1200, 2100]),
        dim=[64, 256, 24, 512][seed // 4],
        sharpness=pick([1.0, 3.0, 8.0]),
    )
    rules = {
        "softcap": pick([0.5, 5.0, 50.0]) if seed & 1 else None,
        "sinks": pick([-20, 5, 12]) + 3 * torch.randn(heads) if seed & 2 else None,
    }
    index = foveal.KVIndex(keys, values + 1)
    _, error, _ = check_promise(query, index, pick([0.1, 0.01, 0.001]), **rules)
    assert error.mean() < 0.1
    assert check_promise(query, index, 0.0, **rules)[1].max() < 1e-4


@pytest.mark.parametrize("dim", [64, 256, 512])
@pytest.mark.parametrize(("softcap", "sink"), [(None, None), (2.0, None), (40.0, 6.0), (None, 9.0)])
def test_a_key_just_at_the_threshold(kernel, dim, softcap, sink):
    """Its residual points along the query, and its codes equal everyone else's."""
    signs = torch.tensor([1.0, -1.0]).repeat(dim // 2)
    keys = torch.full((1, 1, 1100, dim), 7.0)
    keys[:, :, 0::128], keys[:, :, 1::128] = 0, 15
    keys[:, :, 300] += 0.49 * signs
    query, values = (signs * 6 / dim).view(1, 1, 1, dim), torch.randn(keys.shape)
    rules = {"softcap": softcap, "sinks": sink and torch.tensor([sink])}
    weight = brute_force(query, keys, values, 1.0, **rules)[1][0, 0, 0, 300].item()
    index = foveal.KVIndex(keys, values, cache_dtype=torch.float32)
    _, _, exact = check_promise(query, index, weight * (1 - 1e-6), scale=1.0, **rules)
    assert exact[0, 0, 0, 300]
    assert dim > 64 or exact[..., 384:1024].sum() < 20  # Bounds widen with the head.


def test_a_sink_that_takes_most_of_the_weight_spares_keys():
    query, keys, values = gaussian(heads=2, length=4000)
    index = foveal.KVIndex(keys, values)
    picks = [check_promise(query, index, sinks=torch.full((2,), x))[2].sum() for x in (-30.0, 18.0)]
    assert picks[1] < picks[0] / 2


def test_a_query_that_sees_only_its_sink_gives_zeros():
    query, keys, values = gaussian(length=20)
    hidden = torch.zeros(1, 20, dtype=torch.bool)
    out, _ = attend(query, foveal.KVIndex(keys, values), 0.01, None, hidden, sinks=torch.ones(4))
    assert not out.any()


@pytest.mark.parametrize(
    ("rules", "message"), [({"softcap": -1.0}, "positive"), ({"sinks": torch.ones(2)}, "4 heads")]
)
def test_bad_rules_are_refused(rules, message):
    query, keys, values = gaussian(length=20)
    with pytest.raises(FovealError, match=message):
        attend(query, foveal.KVIndex(keys, values), 0.01, None, None, **rules)
