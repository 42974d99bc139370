"""Each instruction set against this machine's portable kernels."""

import pytest
import torch

import foveal
from foveal.host.weights import ROUNDED_FORMATS
from foveal.ops.native import lib
from foveal.ops.packed import linear, quantize

from helpers.tensors import gaussian, relative_error

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def and_portable(compute):
    ours = compute()
    lib.use_kernel("portable")
    return ours, compute()


def awkward(numbers):
    """With rows of every size down to subnormal, both zeros, and ties between levels."""
    numbers[..., 128:256, :] *= torch.logspace(-42, 3, 128, dtype=torch.float64)[:, None].float()
    numbers[..., 256:384, :] = (numbers[..., 256:384, :] * 4).round() / 2
    numbers[..., 384:512, :] *= 0
    return numbers


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [5, 64, 80, 128])
def test_an_index_has_the_same_bytes(kernel, dtype, dim):
    _, keys, values = gaussian(length=768, dim=dim)
    keys, values = awkward(keys), awkward(values)

    def build():
        pages = foveal.KVIndex(keys, values, cache_dtype=dtype)._storage.host.pages
        return torch.cat(
            [torch.from_numpy(x[:6].view("uint8")).flatten() for x in (pages.rows, pages.codes)]
        )

    assert torch.equal(*and_portable(build))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [7, 200])
@pytest.mark.parametrize("format", ROUNDED_FORMATS)
def test_rounded_weights_have_the_same_bytes(kernel, format, dtype, inputs):
    weight = awkward(torch.randn(650, inputs)).to(dtype)
    assert torch.equal(*and_portable(lambda: quantize(weight, format).data))


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 13])
def test_int8_products_have_the_same_integer_sums(kernel, tokens):
    """One group leaves no float sum to round differently, so the products are equal to the bit."""
    matrix, x = quantize(torch.randn(70, 32), "int8"), torch.randn(tokens, 32)
    assert torch.equal(*and_portable(lambda: linear(x, matrix)))


@pytest.mark.parametrize("threshold", [0, 0.01])
@pytest.mark.parametrize(("dim", "group", "queries"), [(64, 1, 1), (128, 4, 3), (80, 5, 1)])
def test_attention_differs_only_by_rounding(kernel, threshold, dim, group, queries):
    query, keys, values = gaussian(1, 2 * group, 2, queries, 1100, dim, sharpness=2)
    index = foveal.KVIndex(keys, values)
    (out, exact), (expected, picks) = and_portable(
        lambda: foveal.attention(query, index, threshold=threshold, return_exact=True)
    )
    assert (exact ^ picks).sum() <= 1 + 0.002 * picks.sum()  # A tie may round the other way.
    assert relative_error(out, expected.double()).max() < (3e-3 if threshold else 1e-5)
