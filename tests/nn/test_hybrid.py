import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.attention import Attention
from foveal.nn.heads import Heads
from foveal.nn.hybrid import GatedDeltaNet, hybrid_layers

from helpers.delta import convolved, delta_step, gates_of, unit
from helpers.layers import DIM, LinearContract, inputs, shaken


@pytest.fixture
def layer():
    layer = shaken(GatedDeltaNet(Heads(DIM, 4, num_kv_heads=2, bias=True)))
    layer.calibrate(inputs(2, 30))
    return layer


class TestGatedDeltaNet(LinearContract):
    def test_values_follow_the_equations(self, layer):
        x, heads = inputs(1, 41), layer.heads
        q = unit(silu(convolved(layer.q_conv, heads.queries(x)[0])))
        k = unit(silu(convolved(layer.k_conv, heads.keys(x)[0])))
        v = silu(convolved(layer.v_conv, heads.values(x)[0]))
        log_decay, beta = gates_of(layer.gates, x[0] * layer.input_scale)
        y = torch.zeros(41, 4, 6).double()
        for h, g in enumerate([0, 0, 1, 1]):
            state = torch.zeros(6, 6).double()
            for t in range(41):
                state = delta_step(state, k[g, t], v[g, t], log_decay[t, g], beta[t, g])
                y[t, h] = layer.norm(q[h, t] @ state)
        gate = silu(layer.output_gate(x * layer.input_scale)) * layer.output_scale
        assert_close(layer(x)[0], heads.o_proj(y.flatten(1) * gate))

    def test_calibration_removes_offsets_and_the_scale_of_the_input(self, layer):
        layer = GatedDeltaNet(layer.heads).double()  # Shaken taps would see the offset of padding.
        x, heads = inputs(2, 30), layer.heads
        layer.output_gate.weight.normal_()
        layer.calibrate(x)
        expected, _ = layer(x)
        heads.q_proj.bias += 30
        heads.k_proj.bias -= 30
        for projection in (heads.q_proj, heads.k_proj, heads.v_proj):
            projection.weight /= 7
        layer.calibrate(7 * x)
        assert_close(layer(7 * x)[0], expected)


def test_every_fourth_layer_keeps_a_softmax():
    heads = [Heads(8, 2) for _ in range(6)]
    layers = hybrid_layers(heads, window=5, sinks=2)
    assert [layer.heads for layer in layers] == heads
    assert [type(layer) for layer in layers] == ([Attention, *[GatedDeltaNet] * 3] * 2)[:6]
    assert (layers[4].window, layers[4].sinks) == (5, 2)


@pytest.mark.parametrize("option", [{"window": None}, {"every": 0}, {"sinks": -1}])
def test_bad_options_are_named(option):
    with pytest.raises(FovealError, match=next(iter(option))):
        hybrid_layers([Heads(8, 2)], **{"window": 4} | option)
