import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from foveal.errors import FovealError
from foveal.nn.delta import gated_delta_rule

from helpers.delta import delta_step, unit


def case(length, decay=0.3):
    shapes = (2, 4, length, 5), (2, 2, length, 5), (2, 2, length, 3), (2, 2, 5, 3)
    q, k, v, state = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    log_decay, beta = torch.rand(2, 2, 2, length, dtype=torch.float64)
    return [q, unit(k), v, -decay * log_decay, 2 * beta, state]


def by_the_equation(q, k, v, log_decay, beta, state, erase=True):
    outputs, states = [], []
    for row in range(2):
        for head in range(2):
            memory, read = state[row, head], []
            for t in range(q.shape[2]):
                token = (x[row, head, t] for x in (k, v, log_decay, beta))
                memory = delta_step(memory, *token, erase)
                read.append(q[row, 2 * head : 2 * head + 2, t] @ memory / 5**0.5)
            outputs.append(torch.stack(read, dim=1))
            states.append(memory)
    return torch.stack(outputs).view(2, 4, -1, 3), torch.stack(states).view(state.shape)


@pytest.mark.parametrize("erase", [True, False])
@pytest.mark.parametrize(("length", "size"), [(1, 32), (9, 1), (37, 8), (32, 16), (21, 64)])
@torch.enable_grad()
def test_values_and_gradients_follow_the_equation(length, size, erase):
    inputs = [x.requires_grad_() for x in case(length)]
    ours = gated_delta_rule(*inputs, chunk_size=size, erase=erase)
    expected = by_the_equation(*inputs, erase)
    assert_close(ours, expected)
    weights = [torch.randn_like(x) for x in expected]
    assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (ours, expected)))


@pytest.mark.parametrize("decay", [0, 0.3, 30, 1e4])
def test_chunked_equals_recurrent_in_float32(decay):
    inputs = case(599, decay)
    inputs[3][..., 40] = -torch.inf
    expected = gated_delta_rule(*inputs, chunk_size=1)
    found = gated_delta_rule(*(x.float() for x in inputs))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_a_full_write_is_read_back():
    _, k, v, log_decay, beta, state = case(50)
    assert_close(gated_delta_rule(k, k, v, log_decay, torch.ones_like(beta), state, scale=1)[0], v)


@torch.enable_grad()
def test_strong_decays_make_no_denormals():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            y = function(*args, **kwargs or {})
            if isinstance(y, torch.Tensor) and y.dtype == torch.float32:
                assert not ((y != 0) & (y.abs() < torch.finfo().tiny)).any(), function
            return y

    inputs = [x.float().requires_grad_() for x in case(100, decay=8)]
    with Watch():
        gated_delta_rule(*inputs)[0].sum().backward()


def test_the_state_stays_float32_in_half_precision_and_under_autocast():
    inputs = [x.bfloat16() for x in case(70)]
    y, state = gated_delta_rule(*(x.float() for x in inputs))
    with torch.autocast("cpu"):
        assert_close(gated_delta_rule(*inputs), (y.bfloat16(), state))


@pytest.mark.parametrize(
    ("place", "shape"),
    [(0, (2, 3, 7, 5)), (0, (2, 4, 6, 5)), (1, (2, 7, 5)), (3, (2, 7, 2)), (5, (2, 4, 5, 3))],
)
def test_wrong_shapes_are_named(place, shape):
    inputs = case(7)
    inputs[place] = torch.ones(shape)
    with pytest.raises(FovealError, match="must be"):
        gated_delta_rule(*inputs)
