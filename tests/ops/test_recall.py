"""The promise: no visible key at or above the threshold is left to the codes."""

import random

import pytest
import torch

import foveal

from helpers.tensors import check_promise, gaussian, true_scores

pytestmark = pytest.mark.usefixtures("kernel")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("seed", range(30))
def test_gaussian_inputs_of_any_shape(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    kv_heads, dtype = pick([1, 2, 3]), pick(DTYPES)
    tensors = gaussian(
        batch=pick([1, 2]),
        heads=kv_heads * pick([1, 2, 3, 4, 7, 13]),
        kv_heads=kv_heads,
        queries=pick([1, 2, 17]),
        length=pick([640, 641, 767, 1200, 2500]),
        dim=[64, 128, 80, 96, 256, 5, 24][seed % 7],
        sharpness=pick([1.0, 2.0, 4.0]),
    )
    query, keys, values = (tensor.to(dtype) for tensor in tensors)
    index = foveal.KVIndex(keys, values, cache_dtype=pick([None, torch.float32]))
    out, _, _ = check_promise(query, index, pick([0.1, 0.01, 0.001]))
    assert (out.dtype, out.shape) == (dtype, query.shape)
    assert out.isfinite().all()


@pytest.mark.parametrize("head", [0, 47, 48, 99])
def test_one_sharp_head_in_a_group_of_several_batches(head):
    """The kernels take 48 rows at a time."""
    query, keys, values = gaussian(heads=100, kv_heads=1, queries=2, length=1100, sharpness=0.3)
    query[:, head] *= 12
    _, error, exact = check_promise(query, foveal.KVIndex(keys, values + 1))
    assert error.max() < 0.02
    assert 0 < exact[..., :1024].float().mean() < 0.2


def test_most_keys_stay_coded():
    query, keys, values = gaussian(heads=2, length=8192, sharpness=2)
    _, _, exact = check_promise(query, foveal.KVIndex(keys, values))
    assert exact.float().mean() < 0.1


def on_grid(codes):
    """Keys, [tokens, dim], whose blocks all have a minimum of 0 and a step of 1."""
    keys = codes.float().clone()
    keys[0::128], keys[1::128] = 0, 15
    return keys


def one_head(query, keys):
    keys = keys[None, None]
    index = foveal.KVIndex(keys, torch.randn(keys.shape), cache_dtype=torch.float32)
    return query[None, None, None], index


def check_just_at_threshold(query, index, token):
    """With the threshold a hair under the token's weight, any gap in a bound loses it."""
    weight = true_scores(query, index.keys).softmax(-1)[0, 0, 0, token].item()
    _, _, exact = check_promise(query, index, weight * (1 - 1e-6), scale=1.0)
    assert exact[0, 0, 0, token]
    return exact


def signs(dim):
    return torch.tensor([1.0, -1.0]).repeat(dim // 2)


@pytest.mark.parametrize("dim", [64, 128, 80])
@pytest.mark.parametrize("size", [0.02, 0.1, 0.3])
def test_residual_that_points_along_the_query(dim, size):
    """Cauchy-Schwarz is tight here, and the needle's codes equal everyone else's."""
    keys = on_grid(torch.full((1100, dim), 7))
    keys[300] += 0.49 * signs(dim)
    exact = check_just_at_threshold(*one_head(signs(dim) * size, keys), token=300)
    assert exact[..., 384:1024].sum() < 20


@pytest.mark.parametrize(("size", "lead"), [(0.05, 0), (0.1, 0), (0.05, 1)])
def test_every_other_key_is_overestimated(size, lead):
    """The estimated normaliser is far too high, so only its lower bound finds the needle."""
    keys = on_grid(torch.full((1100, 64), 7) - 0.49 * signs(64))
    keys[256:384] = on_grid(torch.full((128, 64), 7) - 3 * signs(64))
    keys[300] = 7 + lead * signs(64)
    check_just_at_threshold(*one_head(signs(64) * size, keys), token=300)


def test_query_channels_that_round_to_zero_in_int8():
    query = signs(64) * 0.0039
    query[0] = 1.0
    keys = on_grid(torch.full((1100, 64), 7))
    keys[1::128, 0], keys[2::128, 0] = 0, 15
    keys[300, 1:] = 7.5 + 7.5 * signs(64)[1:]
    check_just_at_threshold(*one_head(query, keys), token=300)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("offset", [1e4, 1e6])
def test_offsets_that_cancel_in_float32(seed, offset):
    """On the grid the residuals vanish, and float error is all that the bound has to cover."""
    torch.manual_seed(seed)
    keys = on_grid(torch.randint(0, 16, (1100, 64))) + offset * signs(64)
    query = torch.full((64,), 0.1)
    for token in true_scores(query[None, None, None], keys[None, None]).flatten().topk(4).indices:
        check_just_at_threshold(*one_head(query, keys), token=token)


@pytest.mark.parametrize("offset", range(8_000_000, 8_000_008))
def test_float_error_of_an_estimate(offset):
    keys, query = torch.zeros(1100, 64), torch.zeros(64)
    query[:2] = 1
    # 26 * log2(e) is near a half, which float32 rounds badly at this size.
    keys[256:384, 0], keys[256:384, 1] = offset - 15, -offset - 11
    keys[300, :2] += 15
    check_just_at_threshold(*one_head(query, keys), token=300)


@pytest.mark.parametrize("offset", range(8_000_000, 8_000_008))
def test_float_error_of_an_exact_score(offset):
    keys, query = torch.zeros(1100, 64), torch.zeros(64)
    query[:2] = 1
    keys[-1, 0], keys[-1, 1] = offset + 12, -offset
    keys[300, 0] = 7.5
    check_just_at_threshold(*one_head(query, keys), token=300)


@pytest.mark.parametrize("gap", [0.05, 0.2, 0.35, 0.5, 0.65])
def test_rough_exponentials_do_not_inflate_the_normaliser(gap):
    """With exact codes and equal scores, the error of the fast exponential never averages out."""
    keys = torch.zeros(4097, 16)
    keys[5::128, 0] = 15
    query = torch.zeros(16)
    query[0] = gap / 15
    check_just_at_threshold(*one_head(query, keys), token=5)


def spoil(kind, query, keys):
    if kind == "outlier rows":
        keys[:, :, ::97] *= 300
    elif kind == "outlier channels":
        keys[..., :3] *= 200
        query[..., :3] /= 100
    elif kind == "heavy tails":
        keys.cauchy_()
    elif kind == "constant channels":
        keys[..., ::2] = 3.25
    elif kind == "identical keys":
        keys[:] = keys[:, :, :1].clone()
    elif kind == "scores beyond float16":
        keys *= 300
        query *= 100
    elif kind == "scores shifted down":
        keys[..., 0], query[..., 0] = 100, -80
    elif kind == "tiny keys":
        keys *= 1e-25
        query *= 1e25
    elif kind == "huge keys":
        keys *= 1e25
        query *= 1e-25
    elif kind == "zero query":
        query.zero_()
    elif kind == "one sink":
        keys[:, :, 0] = query[:, ::2, 0] * 0.5


@pytest.mark.parametrize("cache_dtype", [None, torch.float32])
@pytest.mark.parametrize(
    "kind",
    [
        "outlier rows",
        "outlier channels",
        "heavy tails",
        "constant channels",
        "identical keys",
        "scores beyond float16",
        "scores shifted down",
        "tiny keys",
        "huge keys",
        "zero query",
        "one sink",
    ],
)
def test_hostile_inputs(kind, cache_dtype):
    query, keys, values = gaussian(queries=5)
    spoil(kind, query, keys)
    index = foveal.KVIndex(keys, values + 1, cache_dtype=cache_dtype)
    for threshold in (0.05, 0.01, 0.0005):
        _, error, _ = check_promise(query, index, threshold)
        assert error.mean() < 0.03


@pytest.mark.parametrize("scale", [-0.2, 0.0, 1.0])
def test_any_scale(scale):
    query, keys, values = gaussian()
    _, error, _ = check_promise(query, foveal.KVIndex(keys, values + 1), scale=scale)
    assert error.mean() < 0.01


def test_hidden_keys_do_not_raise_the_normaliser():
    query, keys, values = gaussian(queries=1, heads=2)
    keys[:, :, 700:705] = query * 3
    key_mask = torch.ones(1, 1500, dtype=torch.bool)
    key_mask[:, 700:705] = False
    _, error, _ = check_promise(query, foveal.KVIndex(keys, values), key_mask=key_mask)
    assert error.max() < 0.05


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_edits(seed):
    torch.manual_seed(seed)
    dice = random.Random(seed)
    _, keys, values = gaussian(batch=3, length=700, dim=32)
    index = foveal.KVIndex(keys, values)
    for _ in range(25):
        edit = dice.choice(["append", "append", "truncate", "reorder", "reorder", "resize"])
        if edit == "append":
            _, *new = gaussian(batch=len(keys), length=dice.choice([0, 1, 127, 128, 300]), dim=32)
            index.append(*new)
            keys, values = torch.cat([keys, new[0]], 2), torch.cat([values, new[1]], 2)
        elif edit == "truncate":
            length = max(len(index) - dice.choice([0, 1, 100, len(index) % 128, 260]), 520)
            index.truncate(length)
            keys, values = keys[:, :, :length], values[:, :, :length]
        else:
            count = len(keys) if edit == "reorder" else dice.randint(1, 4)
            rows = dice.choices(range(len(keys)), k=count)
            index.select(rows)
            keys, values = keys[rows], values[rows]
        assert torch.equal(index.keys, keys.half())
        assert torch.equal(index.values, values.half())
        query = gaussian(batch=len(keys), dim=32, length=0)[0]
        out, _, _ = check_promise(query, index)
        assert torch.equal(out, foveal.attention(query, foveal.KVIndex(keys, values)))
