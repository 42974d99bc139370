import pytest
import torch
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.attention import Attention
from foveal.nn.heads import Heads
from foveal.nn.linearized import LinearizedAttention

from helpers.delta import convolved, delta_step, gates_of, unit
from helpers.layers import DIM, LinearContract, inputs, rotated, shaken


def make(**options):
    layer = LinearizedAttention(Heads(DIM, 4, num_kv_heads=2), **options).double()
    layer.calibrate(inputs(2, 80) + 0.3)
    layer.share.bias.zero_()
    return shaken(layer)


class TestLinearized(LinearContract):
    @pytest.fixture(params=[(9, 3, 4), (1, 0, 1)], ids=str)
    def layer(self, request):
        window, sinks, conv_size = request.param
        return make(window=window, sinks=sinks, conv_size=conv_size)


@pytest.mark.parametrize(("window", "sinks", "erase"), [(7, 3, True), (2, 0, True), (34, 5, False)])
def test_each_past_token_is_in_the_softmax_or_in_the_state(window, sinks, erase):
    layer, x = make(window=window, sinks=sinks, erase=erase), inputs(1, 47)
    heads = layer.heads
    q, k, v = heads.queries(x)[0], heads.keys(x)[0], heads.values(x)[0]
    far_q, far_k, far_v = map(convolved, (layer.q_conv, layer.k_conv, layer.v_conv), (q, k, v))
    features = 2 * unit(x[0] - layer.input_mean)
    (log_decay, beta), logits = gates_of(layer.gates, features), layer.share(features)
    y = torch.zeros_like(q)
    for h, g in enumerate([0, 0, 1, 1]):
        scores, state = rotated(q[h]) @ rotated(k[g]).T / 6**0.5, torch.zeros(6, 6).double()
        for t in range(47):
            exact = [j for j in range(t + 1) if j < sinks or j > t - window]
            y[h, t] = scores[t, exact].softmax(0) @ v[g, exact]
            if (j := t - window) >= sinks:
                token = unit(far_k[g, j]), far_v[g, j], log_decay[j, g], beta[j, g]
                state = delta_step(state, *token, erase)
                far = layer.far_gain[h] * (unit(far_q[h, t]) @ state) / (1 if erase else 6**0.5)
                far += layer.v_conv.centre[g] + layer.value_spread[h] * layer.far_bias[h]
                mass = scores[t, exact].logsumexp(0) - layer.mass_mean[h]
                share = (logits[t, h] - layer.mass_slope[h] * mass).sigmoid()
                y[h, t] = y[h, t].lerp(far[0], share)
    assert_close(layer(x)[0], heads.merge(y[None]), atol=1e-5, rtol=0)


def test_the_first_64_outputs_are_the_teachers():
    layer, x = make(), inputs(2, 65)
    ours, theirs = layer(x)[0], Attention(layer.heads)(x)[0]
    assert_close(ours[:, :64], theirs[:, :64])
    assert (ours - theirs)[:, 64].norm() > 0.1


@torch.enable_grad()
def test_it_starts_near_the_window_and_learns_with_the_backbone_frozen():
    heads, x = Heads(DIM, 4, num_kv_heads=2).requires_grad_(False), torch.randn(4, 60, DIM) + 0.5
    before = {name: tensor.clone() for name, tensor in heads.state_dict().items()}
    layer, target = LinearizedAttention(heads, window=8, sinks=2), Attention(heads)(x)[0]
    layer.calibrate(x)
    window = Attention(heads, window=8, sinks=2)(x)[0]
    assert (layer(x)[0] - window).norm() < 0.1 * window.norm()
    new = [p for name, p in layer.named_parameters() if not name.startswith("heads.")]
    optimiser = torch.optim.Adam(new, 0.1)
    for _ in range(15):
        optimiser.zero_grad()
        (layer(x)[0] - target).square().mean().backward()
        optimiser.step()
    assert all(p.grad.any() for p in new)
    assert (layer(x)[0] - target).norm() < 0.6 * (window - target).norm()
    assert_close(heads.state_dict(), before, atol=0, rtol=0)


def test_calibration_removes_offsets_of_the_keys_and_is_saved():
    heads, x = Heads(DIM, 4, num_kv_heads=2, rope=None, bias=True).double(), inputs(2, 90)
    layer, loaded = (LinearizedAttention(heads).double() for _ in range(2))
    heads.q_proj.weight[::6] = heads.q_proj.bias[::6] = 0  # The softmax ignores channel 0.
    layer.calibrate(x)
    expected, _ = layer(x)
    heads.k_proj.bias[::6] += 30
    layer.calibrate(x)
    loaded.load_state_dict(layer.state_dict())
    assert_close(loaded(x)[0], expected)


def test_window_keys_are_cached_once():
    state = LinearizedAttention(Heads(DIM, 4, num_kv_heads=2))(torch.ones(1, 99, DIM))[1]
    keys, memory, gates, queries = (56 + 3 + 8) * 2 * 6, 2 * 6 * 6, 56 * 2 * 2, 3 * 4 * 6
    assert state.nbytes == 4 * (2 * keys + memory + gates + queries)


@pytest.mark.parametrize("option", [{"window": 0}, {"sinks": -1}, {"conv_size": 0}])
def test_bad_options_are_named(option):
    with pytest.raises(FovealError, match=next(iter(option))):
        LinearizedAttention(Heads(8, 2), **option)


def test_calibration_needs_tokens_beyond_the_window():
    with pytest.raises(FovealError, match="over 64 tokens"):
        make().calibrate(inputs(1, 64))
