import itertools

import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn import grouped
from foveal.nn.heads import Heads
from foveal.nn.mita import MiTA, mita_attention

from helpers.layers import DEVICES, DIM, LargestTensor, inputs, rotated, shaken, work_of

SHARED = ["landmarks", "remainder", None]
IMAGE = {"landmarks": (2, 3), "top_k": 9, "grid": (5, 7), "special_tokens": 2}


def tensors(tokens=37, batch=2, heads=3):
    return torch.randn(3, batch, heads, tokens, 8, dtype=torch.float64).unbind()


def one_head(q, k, v, shared, top_k, shared_scale=0.3, route_special=False):
    """Query by query, for IMAGE's layout and a scale of 0.3."""
    pooled = adaptive_avg_pool2d(q[2:].T.unflatten(1, (5, 7)), (2, 3)).flatten(1).T
    outputs = []
    for i, query in enumerate(q):
        if i < 2 and not route_special:
            outputs.append((k @ query * 0.3).softmax(0) @ v)
            continue
        landmark = pooled[(pooled @ query).argmax()]
        top, rest = (k @ landmark).argsort(descending=True).tensor_split([top_k])
        logits, values = [k[top] @ query * 0.3], [v[top]]
        if shared == "landmarks":
            logits.append(pooled @ query * shared_scale)
            values.append((pooled @ k.T * 0.3).softmax(1) @ v)
        if shared == "remainder":  # The log of its total weight, to first order about the landmark.
            scores = k[rest] @ landmark * 0.3
            slope = scores.softmax(0) @ k[rest] * 0.3
            logits.append((scores.logsumexp(0) + slope @ (query - landmark))[None])
            values.append((scores.softmax(0) @ v[rest])[None])
        outputs.append(torch.cat(logits).softmax(0) @ torch.cat(values))
    return torch.stack(outputs)


@torch.enable_grad()
@pytest.mark.parametrize(
    "options",
    [
        *({"shared": shared, "top_k": 9} for shared in SHARED),
        {"shared": "landmarks", "top_k": 0},
        {"shared": "remainder", "top_k": 0},
        {"shared": "landmarks", "top_k": 9, "shared_scale": 0.09, "route_special": True},
    ],
)
def test_values_and_gradients_equal_a_loop(options):
    q, k, v = tensors(heads=4)
    q, k, v = leaves = [x.clone().requires_grad_() for x in (q, k[:, :2], v[:, :2, :, :5])]
    y = mita_attention(q, k, v, scale=0.3, **IMAGE | options)
    lanes = itertools.product(range(2), range(4))
    heads = [one_head(q[b, h], k[b, h // 2], v[b, h // 2], **options) for b, h in lanes]
    expected, weights = torch.stack(heads).view_as(y), torch.randn_like(y)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(out, leaves, weights) for out in (y, expected)))


@pytest.mark.parametrize("shared", ["remainder", None])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (37, 37), (37, 500)])
def test_all_keys_give_dense_attention(shared, tokens, top_k):
    q, k, v = tensors(tokens)
    assert_close(mita_attention(q, k, v, landmarks=5, top_k=top_k, shared=shared), sdpa(q, k, v))


def test_the_remainder_is_exact_for_a_query_that_equals_its_landmark():
    q, k, v = tensors(36)
    q = (3 * q / q.norm(dim=-1, keepdim=True))[:, :, :4].repeat_interleave(9, dim=2)
    assert_close(mita_attention(q, k, v, landmarks=4, top_k=3, shared="remainder"), sdpa(q, k, v))


def test_the_size_of_a_gather_changes_nothing(monkeypatch):
    q, k, v = tensors()
    expected = mita_attention(q, k, v, **IMAGE)
    monkeypatch.setattr(grouped, "CPU_GATHER", 1)
    assert_close(mita_attention(q, k, v, **IMAGE), expected)


@pytest.mark.parametrize("shared", SHARED)
@torch.enable_grad()
def test_padding_in_a_sequence_is_as_if_absent(shared):
    heads = Heads(DIM, 4, num_kv_heads=2, bias=True)
    layer = shaken(MiTA(heads, landmarks=4, top_k=7, shared=shared, special_tokens=1))
    x, mask = inputs(5, 41), torch.ones(5, 41, dtype=torch.bool)
    mask[0, 30:] = mask[1, 1:-2] = mask[3, 7:] = mask[4] = False
    mask[2, 1:] = torch.rand(40) < 0.6
    y = layer(x.masked_fill(~mask[..., None], torch.nan), mask=mask)
    assert not y[~mask].any()
    for row, real in enumerate(mask[:4]):
        assert_close(y[row, real], layer(x[None, row, real])[0])
    y.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("shared", SHARED)
def test_a_padded_image_equals_the_image_alone(shared):
    patches = torch.zeros(8, 9, dtype=torch.bool)
    patches[1:6, :7] = True
    real = torch.cat([torch.ones(2, dtype=torch.bool), patches.flatten()])
    qkv = [x.masked_fill(~real[:, None], torch.nan) for x in tensors(74)]
    y = mita_attention(*qkv, **IMAGE | {"grid": (8, 9)}, shared=shared, mask=real.expand(2, -1))
    alone = mita_attention(*(x[:, :, real] for x in qkv), **IMAGE, shared=shared)
    assert_close(y[:, :, real], alone)
    assert not y[:, :, ~real].any()


def test_a_landmark_with_only_padding_is_neither_read_nor_chosen():
    real = torch.tensor([0, 0, 1, 1] * 2 + [1] * 8, dtype=torch.bool)
    quadrants = [2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]
    qkv = tensors(16, heads=30)
    y = mita_attention(*qkv, landmarks=(2, 2), grid=(4, 4), top_k=3, mask=real.expand(2, -1))
    expected = mita_attention(*(x[:, :, quadrants] for x in qkv), landmarks=3, top_k=3)
    assert_close(y[:, :, quadrants], expected)


def test_the_layer_uses_its_heads_and_options():
    heads, x = shaken(Heads(DIM, 3)), inputs(1, 37)
    heads.scale, options = 0.3, {"top_k": 9, "shared_scale": 0.1, "route_special": True}
    layer = MiTA(heads, landmarks=(2, 3), special_tokens=2, **options)
    qkv = rotated(heads.queries(x))[0], rotated(heads.keys(x))[0], heads.values(x)[0]
    y = torch.stack([one_head(*lane, "landmarks", **options) for lane in zip(*qkv, strict=True)])
    assert_close(layer(x, grid=(5, 7)), heads.merge(y[None]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("shared", SHARED)
@pytest.mark.parametrize("alike", [False, True])
def test_work_is_linear_and_keys_are_not_gathered_for_each_query(shared, alike):
    def run(tokens):
        q, k, v = tensors(tokens, batch=1)
        mita_attention(q + 9 * alike, k, v, landmarks=8, top_k=32, shared=shared)

    assert work_of(lambda: run(2048)) < 4.3 * work_of(lambda: run(512))
    with LargestTensor() as seen:
        run(2048)
    assert seen.largest < 3 * 2048 * 32 * 8 / 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shared", SHARED)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
@torch.enable_grad()
def test_other_types_and_devices(device, shared, dtype, error):
    torch.use_deterministic_algorithms(False)  # CUDA has no such cumsum.
    layer = shaken(MiTA(Heads(DIM, 3), landmarks=4, top_k=30, shared=shared), 0.05)
    x, mask = inputs(2, 75), torch.arange(75) >= torch.tensor([[0], [52]])
    expected = layer(x, mask=mask)
    y = layer.to(device, dtype)(x.to(device, dtype), mask=mask.to(device))
    assert y.dtype == dtype
    assert (y.cpu() - expected).norm() < error * expected.norm()
    y.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("shared", SHARED)
def test_autocast_with_float32_queries(shared):
    q, k, v = (x.float() for x in tensors())
    options = {**IMAGE, "top_k": 30, "shared": shared, "mask": torch.rand(2, 37) < 0.9}
    with torch.autocast("cpu", torch.bfloat16):
        y = mita_attention(q, k, v.bfloat16(), **options)
    assert (y - mita_attention(q, k, v, **options)).norm() < 0.15 * y.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": None}, "give grid="),
        ({"special_tokens": 1}, "do not make 37 tokens"),
        ({"special_tokens": 37}, "leave none"),
        ({"landmarks": 0}, "landmarks must be"),
        ({"landmarks": (2, 0)}, "each side of landmarks"),
        ({"grid": 35}, "grid must be"),
        ({"top_k": 0, "shared": None}, "without the shared expert"),
        ({"shared": True}, "shared must be"),
        ({"shared": "remainder", "shared_scale": 0.1}, "applies only"),
        ({"mask": torch.ones(2, 37)}, "mask must be bool"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(FovealError, match=message):
        mita_attention(*tensors(), **IMAGE | options)


def test_cross_attention_is_refused():
    q, k, v = tensors()
    with pytest.raises(FovealError, match="same tokens"):
        mita_attention(q[:, :, :9], k, v, landmarks=2)
