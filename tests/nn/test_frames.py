import copy

import pytest
import torch
from torch.testing import assert_close

from foveal.errors import FovealError
from foveal.nn.frames import FrameAttention
from foveal.nn.heads import Heads

from helpers.delta import delta_step, gates_of, unit
from helpers.layers import DEVICES, DIM, inputs, rotated, shaken, work_of


@pytest.fixture
def layer():
    return shaken(FrameAttention(Heads(DIM, 4, num_kv_heads=2, bias=True)))


def video(batch, frames, tokens):
    return inputs(batch, frames * tokens).view(batch, frames, tokens, DIM)


def ragged(batch, frames, tokens):
    mask = torch.rand(batch, frames, tokens) < 0.7
    mask[0, 1] = mask[1, 0] = False
    return mask


def streamed(layer, x, clean, mask):
    state, outputs = None, []
    for f in range(x.shape[1]):
        outputs.append(layer.read(x[:, f], state, mask=mask[:, f]))
        state = layer.commit(clean[:, f], state, mask=mask[:, f])
    return torch.stack(outputs, dim=1), state


def test_values_follow_the_equations(layer):
    x, clean, heads = inputs(1, 15), inputs(1, 15), layer.heads
    q, k, v = heads.queries(x)[0], heads.keys(x)[0], heads.values(x)[0]
    far_q = unit(rotated(q @ layer.q_map))
    far_k = unit(rotated(heads.keys(clean)[0] @ layer.k_map))
    far_v = heads.values(clean)[0] @ layer.v_map
    (log_decay, beta), share = gates_of(layer.gates, clean[0]), layer.share(x[0]).sigmoid()
    y = torch.zeros_like(q)
    for h, g in enumerate([0, 0, 1, 1]):
        scores, state = rotated(q[h]) @ rotated(k[g]).T / 6**0.5, torch.zeros(6, 6).double()
        for frame in torch.arange(15).split(5):
            y[h, frame] = scores[frame][:, frame].softmax(1) @ v[g, frame]
            y[h, frame] += share[frame, h, None] * (far_q[h, frame] @ state) / 6**0.5
            for t in frame:
                state = delta_step(state, far_k[g, t], far_v[g, t], log_decay[t, g], 2 * beta[t, g])
    found, _ = layer(x.view(1, 3, 5, DIM), clean=clean.view(1, 3, 5, DIM))
    assert_close(found.flatten(1, 2), heads.merge(y[None]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("tokens", [1, 37])
@torch.enable_grad()
def test_streaming_equals_the_batched_pass_with_its_gradients(layer, tokens):
    x, clean = (video(2, 4, tokens).requires_grad_() for _ in range(2))
    mask, weights, leaves = (
        ragged(2, 4, tokens),
        video(2, 4, tokens),
        [x, clean, *layer.parameters()],
    )
    (ours, state), (theirs, last) = (
        layer(x, clean=clean, mask=mask),
        streamed(layer, x, clean, mask),
    )
    assert_close((ours, state.seen, state.tensors), (theirs, last.seen, last.tensors))
    assert_close(*(torch.autograd.grad(y, leaves, weights) for y in (ours, theirs)))


@torch.enable_grad()
def test_gradients_agree_with_differences(layer):
    x = video(2, 3, 4).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: layer(x)[0], x, fast_mode=True)


def test_padding_is_as_if_absent(layer):
    x, mask = video(3, 4, 7), ragged(3, 4, 7)
    y, _ = layer(x.masked_fill(~mask[..., None], torch.nan), mask=mask)
    assert not y[~mask].any()
    for row in range(3):
        state = None
        for f, real in enumerate(mask[row]):
            if real.any():
                assert_close(y[row, f, real], layer.read(x[None, row, f, real], state)[0])
                state = layer.commit(x[None, row, f, real], state)


def test_calls_leave_a_state_as_it_was(layer):
    x = video(2, 4, 5)
    _, state = layer(x[:, :2])
    before = state.tensors["memory"].clone()
    layer.read(x[:, 3], state)
    layer.commit(x[:, 3], state)
    assert torch.equal(state.tensors["memory"], before)
    assert_close(layer(x[[1], 2:], state.select([1]))[0], layer(x)[0][[1], 2:])


def test_the_state_is_constant_and_the_work_linear(layer):
    assert layer(video(1, 1, 8))[1].nbytes == layer(video(1, 9, 8))[1].nbytes == 2 * 6 * 6 * 8
    short, long = (work_of(lambda n=n: layer(video(1, n, 8))) for n in (8, 32))
    assert long < 4.1 * short


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_other_types_and_devices(layer, device, dtype, error):
    torch.use_deterministic_algorithms(False)  # CUDA has no such cumsum.
    x, mask = video(2, 3, 9), ragged(2, 3, 9)
    expected, _ = layer(x, mask=mask)
    y, state = copy.deepcopy(layer).to(device, dtype)(x.to(device, dtype), mask=mask.to(device))
    assert (y.dtype, state.tensors["memory"].dtype) == (dtype, torch.float32)
    assert (y.cpu() - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda layer, x: layer(x[0]), "batch, frames"),
        (lambda layer, x: layer(x, clean=x[:, :1]), "the same"),
        (lambda layer, x: layer(x, mask=x[..., 0]), "bool"),
        (lambda layer, x: layer.read(x), "batch, tokens, dim"),
        (lambda layer, x: layer.commit(x[:1, 0], layer(x)[1]), "the state has 2"),
    ],
)
def test_mistakes_are_named(layer, mistake, message):
    with pytest.raises(FovealError, match=message):
        mistake(layer, video(2, 3, 4))
