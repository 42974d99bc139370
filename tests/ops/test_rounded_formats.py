import math

import pytest
import torch
from scipy.linalg import hadamard
from torch.nn.functional import pad, silu

from foveal.host.weights import ROUNDED_FORMATS
from foveal.ops.packed import dequantize, linear, mix_experts, quantize

from helpers.tensors import relative_error

pytestmark = pytest.mark.usefixtures("kernel")

SIGNS = torch.tensor([-1.0 if 0x2D1C9F47B3E86A05 >> c & 1 else 1.0 for c in range(64)])
ROTATION = SIGNS[:, None] * torch.from_numpy(hadamard(64)).double() / 8
ERRORS = {"int8": 0.008, "rot8": 0.009}  # Of the worst row. rot8 has a quarter as many scales.


@pytest.fixture(params=ROUNDED_FORMATS)
def format(request):
    return request.param


def has_dot_product(kernel):
    return kernel.removeprefix("emulated-") not in ("avx512", "avx2", "portable")


def rotated(x, rotation=ROTATION):
    groups = pad(x.double(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 64))
    return (groups @ rotation).flatten(1)


def rounded_for_halves(x, limit):
    groups = pad(x, (0, -x.shape[1] % 32)).view(len(x), -1, 8, 2, 2)  # Step, half, neighbour.
    peak = torch.maximum(groups.abs().amax(-1), groups.sum(-1).abs()).amax((2, 3))
    norm = groups.norm(dim=(2, 4)).amax(-1)
    scale = torch.maximum(peak / 127 + 1e-18, norm / (limit - 2.01))[..., None, None, None]
    return ((groups / scale).round() * scale).flatten(1)[:, : x.shape[1]]


def rounded(x, format, kernel):
    """The reference for how a kernel rounds its inputs, [tokens, channels]. rot8's are padded."""
    if format == "int8":
        return rounded_for_halves(x, 163).double()
    if not has_dot_product(kernel):
        return rotated(rounded_for_halves(rotated(x), 141), ROTATION.T)
    groups = rotated(x).unflatten(1, (-1, 64))
    scale = groups.abs().amax(-1, keepdim=True) / 127
    return rotated(((groups / scale).round() * scale).flatten(1), ROTATION.T)


def stored_values(matrix):
    """The weights as their bytes describe them. rot8's padding holds rounding errors too."""
    if matrix.format == "int8":
        return dequantize(matrix).double()
    groups, strips = (
        math.ceil(matrix.inputs / 64),
        matrix.data.view(math.ceil(matrix.outputs / 32), -1),
    )
    pairs = pad(strips[:, :-128], (0, groups % 2 * 2048)).unflatten(1, (-1, 64 + 2 * 2048))
    scales = pairs[..., :64].reshape(len(strips), -1, 1, 32, 1).double()
    levels = pairs[..., 64:].reshape(len(strips), -1, 16, 32, 4).double() - 128
    values = (levels * scales)[:, :groups].permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)
    values *= strips[:, -128:].contiguous().view(torch.float32).reshape(-1, 1)
    return rotated(values[: matrix.outputs], ROTATION.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (33, 31), (70, 200), (64, 1024)])
def test_weights_keep_about_eight_bits(format, dtype, shape):
    weight = (torch.randn(shape) * torch.logspace(-3, 2, shape[0])[:, None]).to(dtype)
    matrix = quantize(weight, format)
    assert relative_error(dequantize(matrix), weight.double()).max() < ERRORS[format]
    assert relative_error(dequantize(matrix), stored_values(matrix)[:, : shape[1]]).max() < 1e-6
    rows = torch.tensor([[shape[0] - 1, 0]])
    assert torch.equal(dequantize(matrix, rows), dequantize(matrix)[rows])


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.5), ("rot8", 8.125)])
def test_size(format, bits):
    assert quantize(torch.zeros(1024, 1024), format).data.nbytes == 1024 * (128 * bits + 4)


@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 4, 5, 7, 16, 17, 64, 131])
@pytest.mark.parametrize("shape", [(1, 1), (33, 31), (70, 136), (300, 200)])
def test_product_equals_float64_on_the_rounded_numbers(kernel, format, tokens, shape):
    matrix, bias, x = (
        quantize(torch.randn(shape), format),
        torch.randn(shape[0]),
        torch.randn(131, shape[1]),
    )
    expected = rounded(x, format, kernel) @ stored_values(matrix).T + bias
    out = linear(x[:tokens], matrix, bias)
    error = relative_error(out, expected[:tokens])
    assert (error > 1e-5).sum() <= tokens // 50  # A tie may round the other way.
    assert (error < 2e-3).all()
    assert torch.equal(out, linear(x, matrix, bias)[:tokens])


@pytest.mark.parametrize("nonzero", [1, 2, 3, 4, 8, 16, 32])
def test_aligned_weights_and_inputs_do_not_overflow(format, nonzero):
    """Cauchy-Schwarz is tight where an input is a row of the weights."""
    sizes = 1 + torch.linspace(0, 1, 200)[:, None] * torch.rand(200, 32)
    x = torch.cat([sizes, -sizes, sizes * torch.randn(200, 32).sign()])
    x[:, nonzero:] = 0
    if format == "rot8":
        x = rotated(x, ROTATION.T).float()
    expected = x.double() @ x.double().T
    assert (
        (linear(x, quantize(x, format)) - expected).abs() <= 0.03 * expected.diag()[:, None].max()
    ).all()


def test_an_outlier_channel_spoils_only_its_own_group(format):
    weight, x = torch.randn(64, 1024), torch.randn(8, 1024)
    x[:, 100], weight[:, 64:128] = 1e4, 0
    assert (
        relative_error(linear(x, quantize(weight, format)), x.double() @ weight.double().T).max()
        < 0.015
    )


@pytest.mark.parametrize("kind", ["outliers", "constant"])
def test_rotation_keeps_the_precision_of_awkward_inputs(kernel, kind):
    weight, x = torch.randn(256, 1024), torch.randn(8, 1024)
    if kind == "outliers":
        x[:, ::64], weight[:, ::64] = 100, 0
    else:
        x = x / 100 + 1
    ours, plain = (quantize(weight, format) for format in ("rot8", "int8"))
    errors = [
        relative_error(linear(x, m), x.double() @ dequantize(m).double().T) for m in (ours, plain)
    ]
    share = 0.25 if has_dot_product(kernel) else 0.75
    assert errors[0].mean() < (share * errors[1].mean() if kind == "outliers" else 0.012)


def test_zeros_and_nan_stay_where_they_are(format):
    weight, x = torch.randn(40, 64), torch.randn(4, 64)
    weight[1], weight[2, 2], weight[3, 5] = 0, math.nan, math.inf
    x[1], x[2, 3], x[3, 40] = 0, math.nan, math.inf
    out = linear(x, quantize(weight, format))
    assert torch.equal(out.isfinite(), (x @ weight.T).isfinite())
    assert out[0, 1] == out[1, 0] == 0


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 2), (7, 1), (150, 3)])
def test_experts(format, tokens, top_k):
    originals = [
        (torch.randn(104, 72) / 4, torch.randn(104, 72), torch.randn(72, 104)) for _ in range(5)
    ]
    experts = [tuple(quantize(x, format) for x in expert) for expert in originals]
    x, weights = torch.randn(tokens, 72, requires_grad=True), torch.rand(tokens, top_k)
    chosen = torch.rand(tokens, 5).topk(top_k).indices
    with torch.enable_grad():
        each = torch.stack([(silu(x @ g.T) * (x @ u.T)) @ d.T for g, u, d in originals], 1)
        expected = (each[torch.arange(tokens)[:, None], chosen] * weights[..., None]).sum(1)
        ours = torch.autograd.grad(mix_experts(x, experts, chosen, weights).sum(), x)[0]
        theirs = torch.autograd.grad(expected.sum(), x)[0]
    assert relative_error(mix_experts(x, experts, chosen, weights), expected).mean() < 0.025
    assert relative_error(ours, theirs).mean() < 0.025


def test_bad_input_is_named():
    matrix = quantize(torch.randn(8, 8), "rot8")
    with pytest.raises(ValueError, match=r"expected \[..., 8\]"):
        linear(torch.randn(2, 9), matrix)
    with pytest.raises(IndexError, match="row 8 is not among the 8"):
        dequantize(matrix, torch.tensor([8]))
    with pytest.raises(IndexError, match="expert -1"):
        mix_experts(torch.randn(1, 8), [(matrix,) * 3], torch.tensor([[-1]]), torch.ones(1, 1))
