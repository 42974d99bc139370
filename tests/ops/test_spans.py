import random

import pytest
import torch

import foveal
from foveal.ops.spans import append_span, export_span


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_spans_rebuild_the_index_to_the_byte(seed, dtype):
    rng = random.Random(seed)
    keys, values = torch.randn(2, 2, 3, 900, rng.choice([24, 64]))
    whole = foveal.KVIndex(keys, values, cache_dtype=dtype)
    rebuilt = foveal.KVIndex(keys[:, :, :0], values[:, :, :0], cache_dtype=dtype)
    for stop in sorted({*rng.sample([1, 5, 127, 128, 129, 256, 300, 640, 899], 4), 900}):
        append_span(rebuilt, *export_span(whole, len(rebuilt), stop))
    assert torch.equal(rebuilt.keys, keys.to(dtype))
    assert torch.equal(rebuilt.values, values.to(dtype))
    assert torch.equal(rebuilt._storage.codes[:7], whole._storage.codes[:7])
    query = torch.randn(2, 6, 4, keys.shape[3]) * 3
    assert torch.equal(foveal.attention(query, rebuilt), foveal.attention(query, whole))


def test_a_widened_span_widens_the_index():
    keys = torch.randn(1, 1, 400, 16)
    keys[0, 0, 200, 0] = 1e6
    index = foveal.KVIndex(keys[:, :, :100], keys[:, :, :100])
    append_span(index, *export_span(foveal.KVIndex(keys, keys), 100, 400))
    assert torch.equal(index.keys[:, :, 100:], keys[:, :, 100:])


def test_codes_that_the_kernels_could_not_trust_are_refused():
    x = torch.randn(1, 1, 256, 16)
    keys, values, codes = export_span(foveal.KVIndex(x, x), 0, 256)
    index = foveal.KVIndex(x[:, :, :0], x[:, :, :0])
    with pytest.raises(ValueError, match="codes must be"):
        append_span(index, keys, values, codes[:1])
    codes[1, 0, 0, 11] |= 0x80
    with pytest.raises(ValueError, match="negative"):
        append_span(index, keys, values, codes)
    assert len(index) == 0
