import pytest
import torch
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.heads import Heads
from foveal.nn.orthros import OrthrosAttention

from helpers.layers import DIM, CausalContract, inputs, rotated, shaken, work_of


@pytest.fixture(params=[(9, 0), (5, 3)], ids=str)
def layer(request):
    window, sinks = request.param
    return shaken(OrthrosAttention(Heads(DIM, 4, num_kv_heads=2), window=window, sinks=sinks))


class TestBaseStream(CausalContract):
    pass


def reference(layer, x, stream, affine, seen):
    heads = layer.heads
    q, k, v = (
        project(source).view(*x.shape[:2], -1, 6).transpose(1, 2)
        for project, source in ((heads.q_proj, stream), (heads.k_proj, x), (heads.v_proj, x))
    )
    scores = rotated(q * affine.weight + affine.bias) @ rotated(k)[:, [0, 0, 1, 1]].mT / 6**0.5
    y = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v[:, [0, 0, 1, 1]]
    return heads.o_proj(y.transpose(1, 2).flatten(2))


@torch.enable_grad()
def test_both_streams_and_their_gradients_equal_masked_softmaxes(layer):
    x, output = inputs(2, 77), inputs(2, 77)
    i, j = torch.arange(77)[:, None], torch.arange(77)
    near = (j <= i) & ((i - j < layer.window) | (j < layer.sinks))
    y, state = layer(x)
    ours = torch.stack([y, layer.read(output, state)])
    expected = torch.stack(
        [
            reference(layer, x, x, layer.base, near),
            reference(layer, x, output, layer.output, j <= i),
        ]
    )
    assert_close(ours, expected, atol=1e-4, rtol=0)
    upstream, parameters = torch.randn_like(ours), list(layer.parameters())
    gradients = (torch.autograd.grad(y, parameters, upstream) for y in (ours, expected))
    assert_close(*gradients, atol=1e-3, rtol=0)


@pytest.mark.parametrize("last", [1, 6, 41])
def test_the_output_stream_may_be_short_and_padded(layer, last):
    x, output, mask = inputs(4, 41), inputs(4, 41), torch.rand(4, 41) < 0.7
    mask[0], mask[1, -3:], mask[2, :-1], mask[2, -1] = True, False, False, True
    y = layer.read(output[:, -last:], layer(x, mask=mask)[1], mask=mask[:, -last:])
    for row, real in enumerate(mask):
        alone = layer.read(output[None, row, real], layer(x[None, row, real])[1])[0]
        ours = y[row, real[-last:]]
        assert_close(ours, alone[len(alone) - len(ours) :])


def test_prefill_is_linear(layer):
    def prefill(length):
        layer.read(inputs(1, 1), layer(inputs(1, length))[1])

    assert work_of(lambda: prefill(2048)) < 4.3 * work_of(lambda: prefill(512))


def test_reading_ahead_is_refused(layer):
    with pytest.raises(FovealError, match="base stream first"):
        layer.read(inputs(1, 4), layer(inputs(1, 3))[1])
