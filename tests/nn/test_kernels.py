from typing import get_args

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn import kernels
from foveal.nn.attention import Attention
from foveal.nn.heads import Heads
from foveal.nn.kernels import Kernel, KernelAttention, kernel_weights

from helpers.layers import DIM, CausalContract, LargestTensor, inputs, rotated, shaken

# Not called `kernel`, which is the fixture of instruction sets.
every_kernel = pytest.mark.parametrize("name", get_args(Kernel))


class TestLayer(CausalContract):
    @pytest.fixture(params=["sparsemax", "triweight", "relumax"])
    def layer(self, request, monkeypatch):
        monkeypatch.setattr(kernels, "QUERIES", 50)
        return shaken(KernelAttention(Heads(DIM, 4, num_kv_heads=2), kernel=request.param))


@pytest.mark.parametrize(("name", "n"), [("sparsemax", 1), ("biweight", 2), ("triweight", 3)])
@pytest.mark.parametrize("gamma", [0.1, 30.0])  # Supports below and above what entmax sorts first.
def test_entmax_is_regression_with_a_compact_kernel(name, n, gamma):
    q, k = (normalize(inputs(1, count, 8)[0], dim=-1) for count in (7, 301))
    distances = torch.cdist(q, k) ** 2
    low, high = torch.zeros(7, 1).double(), torch.full((7, 1), 1e3).double()
    for _ in range(60):  # The squared bandwidth at which the weights sum to 1.
        middle = (low + high) / 2
        short = (((middle - distances).relu() / (2 * n * gamma)) ** n).sum(-1, keepdim=True) < 1
        low, high = middle.where(short, low), high.where(short, middle)
    heights = (1 - distances / high).relu() ** n
    expected, scores = heights / heights.sum(-1, keepdim=True), q @ k.T / gamma
    assert_close(kernel_weights(scores, name), expected, atol=1e-12, rtol=0)
    assert_close(kernel_weights(scores.float(), name), expected.float(), atol=1e-5, rtol=0)
    assert torch.equal(kernel_weights(scores, name) > 0, expected > 0)


@pytest.mark.parametrize(
    ("name", "scores", "expected"),
    [
        ("relu", [3, 1, -2, -torch.inf], [0.75, 0.25, 0, 0]),
        ("relu", [-3, 0, -torch.inf, -torch.inf], [0.5, 0.5, 0, 0]),
        ("relumax", [-3, -3.75, -4.5, -torch.inf], [0.8, 0.2, 0, 0]),
    ],
)
def test_normalised_relus(name, scores, expected):
    assert_close(kernel_weights(torch.tensor(scores), name), torch.tensor(expected))


@every_kernel
@torch.enable_grad()
def test_hidden_keys_are_as_if_absent_and_gradients_are_right(name):
    scores, hidden = inputs(1, 4, 9)[0], torch.rand(4, 9) < 0.4
    scores[1], hidden[0] = -scores[1].abs(), True

    def weigh(z):
        return kernel_weights(z.masked_fill(hidden, -torch.inf), name)

    weights = weigh(scores)
    assert not weights[hidden].any()
    assert_close(weights.sum(-1), torch.tensor([0.0, 1, 1, 1]).double())
    for row in (1, 2, 3):
        assert_close(weights[row, ~hidden[row]], kernel_weights(scores[row, ~hidden[row]], name))
    assert torch.autograd.gradcheck(weigh, scores.requires_grad_())


@every_kernel
def test_a_row_that_overflowed_shows_it_and_spares_the_others(name):
    scores = torch.randn(3, 40)
    scores[0, 3], scores[1, 5] = torch.nan, torch.inf
    weights = kernel_weights(scores, name)
    assert weights[:2].isnan().all()
    assert_close(weights[2], kernel_weights(scores[2], name))


@every_kernel
@pytest.mark.parametrize(
    ("dtype", "offset", "error"), [(torch.bfloat16, 0, 4e-3), (torch.float32, 1000, 1e-5)]
)
def test_only_rounding_is_lost(name, dtype, offset, error):
    scores = (torch.randn(8, 1001) + offset).to(dtype)
    weights = kernel_weights(scores, name)
    assert weights.dtype == dtype
    assert (weights - kernel_weights(scores.double(), name)).abs().sum(-1).max() < error


@every_kernel
def test_the_layer_equals_a_loop_over_tokens(name):
    layer, x = shaken(KernelAttention(Heads(DIM, 4, num_kv_heads=2), kernel=name)), inputs(2, 19)
    heads, group = layer.heads, [0, 0, 1, 1]
    q, k, v = rotated(heads.queries(x)), rotated(heads.keys(x))[:, group], heads.values(x)[:, group]
    rows = [
        kernel_weights(q[:, :, [t]] @ k[:, :, : t + 1].mT / 6**0.5, name) @ v[:, :, : t + 1]
        for t in range(19)
    ]
    assert_close(layer(x)[0], heads.merge(torch.cat(rows, 2)), atol=1e-4, rtol=0)


def test_softmax_equals_the_baseline_without_holding_every_score():
    heads, x = shaken(Heads(DIM, 2)), inputs(1, 601)
    with LargestTensor() as seen:
        y, _ = KernelAttention(heads, kernel="softmax")(x)
    assert_close(y, Attention(heads)(x)[0])
    assert seen.largest < 601 * 601


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: KernelAttention(Heads(8, 2), kernel="entmax"), "one of softmax, sparsemax"),
        (lambda: kernel_weights(torch.ones(3), "box"), "not 'box'"),
        (lambda: kernel_weights(torch.arange(3), "relu"), "must be floats"),
        (lambda: kernel_weights(torch.ones(3, 0), "relu"), "at least one key"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(FovealError, match=message):
        mistake()
