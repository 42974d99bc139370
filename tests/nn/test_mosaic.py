import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.heads import Heads
from foveal.nn.kernels import kernel_weights
from foveal.nn.mosaic import MemoryMosaic, leaky_sum

from helpers.layers import DIM, CausalContract, in_pieces, inputs, shaken, work_of


class TestLayer(CausalContract):
    @pytest.fixture(params=[("softmax", 4), ("biweight", 2)], ids=str)
    def layer(self, request):
        name, groups = request.param
        heads = Heads(DIM, 4, num_kv_heads=groups, bias=groups == 2)
        return shaken(MemoryMosaic(heads, kernel=name))


@pytest.mark.parametrize("name", ["softmax", "sparsemax", "relu"])
def test_values_equal_a_loop_over_tokens(name):
    layer, x = shaken(MemoryMosaic(Heads(DIM, 4), kernel=name)), inputs(2, 45)
    heads, lags = layer.heads, torch.arange(45)[:, None] - torch.arange(45)
    k = (-layer.log_rate.exp() * lags).exp().tril() @ heads.keys(x)
    k, v = normalize(k, dim=-1) * layer.log_key_scale.exp(), heads.values(x)
    v = (1 - layer.blend) * v[:, :, :-1] + layer.blend * v[:, :, 1:]
    v = normalize(v, dim=-1) * layer.log_value_scale.exp()
    rows = [kernel_weights(k[:, :, [t]] @ k[:, :, :t].mT, name) @ v[:, :, :t] for t in range(1, 45)]
    y, _ = layer(x)
    assert not y[:, 0].any()
    assert_close(y[:, 1:], heads.merge(torch.cat(rows, 2)))


@pytest.mark.parametrize("length", [1, 32, 33, 1057])
def test_the_leaky_sum_equals_its_recurrence(length):
    x, rates = inputs(3, length, 2)[None], torch.tensor([1e-4, 0.5, 50]).double().view(3, 1, 1)
    expected = x.clone()
    for t in range(1, length):
        expected[:, :, t] += (-rates[:, 0]).exp() * expected[:, :, t - 1]
    assert_close(leaky_sum(x, rates), expected)


@torch.enable_grad()
def test_the_leaky_sum_is_stable_and_linear_over_long_inputs():
    rates = torch.tensor([1e-4, 5.0]).view(2, 1, 1).requires_grad_()
    y, counts = leaky_sum(torch.ones(1, 2, 100_001, 1), rates), torch.arange(1, 100_002)[:, None]
    geometric = (-rates.double() * counts).expm1() / (-rates.double()).expm1()
    assert_close(y[0], geometric.float(), rtol=1e-5, atol=0)
    found, expected = (torch.autograd.grad(each.sum(), rates) for each in (y, geometric))
    assert_close(found, expected, rtol=1e-3, atol=0)
    short, long = (
        work_of(lambda n=n: leaky_sum(torch.ones(1, 2, n, 4), rates)) for n in (2048, 8192)
    )
    assert long < 4.1 * short


def test_a_slow_leak_survives_steps_in_bfloat16():
    layer, x = MemoryMosaic(Heads(DIM, 2)).bfloat16(), torch.ones(1, 1050, DIM).bfloat16()
    layer.log_rate.fill_(-10)
    stepped, whole = in_pieces(layer, x, range(1000, 1050))[1], layer(x)[1]
    assert_close(stepped.tensors["last_sum"], whole.tensors["last_sum"], rtol=1e-4, atol=0)


def test_an_unknown_kernel_is_named():
    with pytest.raises(FovealError, match="not 'box'"):
        MemoryMosaic(Heads(8, 2), kernel="box")
