"""What every causal layer promises. A test class inherits `CausalContract` and gives a `layer`."""

import copy
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DIM = 24
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def shaken(module, amount=0.2):
    """In float64, with noise on every parameter: zeros and identities hide mistakes."""
    module = module.double()
    for parameter in module.parameters():
        parameter.data += amount * torch.randn_like(parameter)
    return module


def inputs(batch, length, dim=DIM):
    return torch.randn(batch, length, dim, dtype=torch.float64)


def in_pieces(layer, x, cuts, mask=None):
    state, outputs = None, []
    for start, stop in pairwise([0, *cuts, x.shape[1]]):
        piece = None if mask is None else mask[:, start:stop]
        y, state = layer(x[:, start:stop], state, mask=piece)
        outputs.append(y)
    return torch.cat(outputs, dim=1), state


def rotated(x, base=10_000.0):
    """RoPE for x [..., tokens, head_dim], by complex multiplication."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * base ** -(torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


class LargestTensor(TorchDispatchMode):
    """Notes the most elements that any operation returns, and their total."""

    largest = total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not function.is_view:
                self.largest = max(self.largest, leaf.numel())
                self.total += leaf.numel()
        return result


def work_of(run):
    """Elements written, with SDPA made to show its scores."""
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, LargestTensor() as seen:
        run()
    return seen.total


class CausalContract:
    """Needs a `layer` fixture: `shaken`, and DIM wide."""

    @pytest.mark.parametrize("cuts", [[1, 2, 3], [70], [5, 6, 7, 73, 138], range(1, 139, 3)])
    def test_any_split_equals_one_pass(self, layer, cuts):
        x = inputs(2, 139)
        assert_close(in_pieces(layer, x, cuts)[0], layer(x)[0])

    def test_later_tokens_change_nothing(self, layer):
        x = inputs(2, 83)
        other = torch.cat([x[:, :41], inputs(2, 42)], dim=1)
        assert_close(layer(other)[0][:, :41], layer(x)[0][:, :41])

    @pytest.mark.parametrize("cuts", [[], [1, 2, 30, 31, 32, 80, 81]])
    def test_padding_anywhere_is_as_if_absent(self, layer, cuts):
        x, mask = inputs(5, 91), torch.ones(5, 91, dtype=torch.bool)
        mask[:, 0] = mask[1, :37] = mask[2, 20:85] = mask[4, :-2] = False
        mask[3] &= torch.rand(91) < 0.6
        y, _ = in_pieces(layer, x.masked_fill(~mask[..., None], torch.nan), cuts, mask)
        assert not y[~mask].any()
        for row, real in enumerate(mask):
            assert_close(y[row, real], layer(x[None, row, real])[0][0])

    def test_a_state_can_be_continued_twice_and_reordered(self, layer):
        x, mask = inputs(3, 45), torch.arange(45) >= torch.tensor([[0], [38], [9]])
        whole, _ = layer(x, mask=mask)
        _, state = layer(x[:, :40], mask=mask[:, :40])
        layer(inputs(3, 7), state)
        for rows in (torch.tensor([2, 2, 0, 1]), [1]):
            assert_close(layer(x[rows, 40:], state.select(rows))[0], whole[rows, 40:])

    @torch.enable_grad()
    def test_gradients_agree_with_differences_and_between_passes(self, layer):
        x, weights = inputs(2, 71).requires_grad_(), inputs(2, 71)
        mask = torch.arange(71) >= torch.tensor([[0], [12]])
        leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]

        def loss(cuts=()):
            return (in_pieces(layer, x, cuts, mask)[0] * weights).sum()

        whole = torch.autograd.grad(loss(), leaves, materialize_grads=True)
        assert_close(torch.autograd.grad(loss([1, 9, 70]), leaves, materialize_grads=True), whole)
        steps = [1e-7 * torch.randn_like(leaf) for leaf in leaves]
        values = []
        for sign in (1, -2):
            for leaf, step in zip(leaves, steps, strict=True):
                leaf.data += sign * step
            values.append(loss().item())
        slope = sum((g * step).sum().item() for g, step in zip(whole, steps, strict=True))
        assert (values[0] - values[1]) / 2 == pytest.approx(slope, rel=1e-4)

    @pytest.mark.parametrize("device", DEVICES)
    @pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
    @torch.enable_grad()
    def test_other_types_and_devices(self, layer, device, dtype, error):
        torch.use_deterministic_algorithms(False)  # CUDA has no such cumsum.
        x, mask = inputs(2, 75), torch.arange(75) >= torch.tensor([[0], [12]])
        expected, _ = layer(x, mask=mask)
        moved = copy.deepcopy(layer).to(device, dtype)
        y, _ = in_pieces(moved, x.to(device, dtype), [70, 71], mask.to(device))
        assert y.dtype == dtype
        assert (y.cpu() - expected).norm() < error * expected.norm()
        y.sum().backward()
        assert all(p.grad.isfinite().all() for p in moved.parameters() if p.grad is not None)

    @pytest.mark.parametrize("autocast", [False, True])
    @torch.enable_grad()
    def test_float16_survives_zeros_and_large_inputs(self, layer, autocast):
        layer, x = layer.float(), inputs(2, 75).float()
        for module in layer.modules():  # Without biases, zero tokens give zero vectors.
            if getattr(module, "bias", None) is not None:
                module.bias.data.zero_()
        x[0, :9] = x[1, 30:40] = 0
        if not autocast:
            layer, x = layer.half(), x.half()
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            y, large = layer(x)[0], layer(100 * x)[0]
        y.float().mean().backward()
        assert large.isfinite().all()
        assert all(p.grad.isfinite().all() for p in layer.parameters() if p.grad is not None)

    def test_weights_load_into_an_empty_copy(self, layer):
        x, empty = inputs(1, 30), copy.deepcopy(layer).to("meta").to_empty(device="cpu")
        empty.load_state_dict(layer.state_dict())
        assert torch.equal(empty(x)[0], layer(x)[0])


class LinearContract(CausalContract):
    """Also for a layer whose cost is linear and whose state is bounded, with a window under 100."""

    def test_work_is_linear(self, layer):
        short, long = (work_of(lambda n=n: layer(inputs(1, n))) for n in (512, 2048))
        assert long < 4.3 * short

    def test_the_state_stops_growing(self, layer):
        short, long = (layer(inputs(1, n))[1] for n in (130, 700))
        assert short.nbytes == long.nbytes == layer(inputs(1, 1), long)[1].nbytes
        held = sum(tensor.untyped_storage().nbytes() for tensor in long.tensors.values())
        assert held == long.nbytes
