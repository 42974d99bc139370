"""The Triton kernels: on a GPU if there is one, or else in Triton's interpreter."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveal
from foveal.ops import reference

from helpers.models import VOCAB, tiny
from helpers.tensors import brute_force, gaussian, relative_error, visibility

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [
    pytest.mark.skipif(
        DEVICE == "cpu" and os.environ.get("TRITON_INTERPRET") != "1",
        reason="left to `make test-triton`",
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, in the interpreter.
]


@pytest.fixture
def triton(monkeypatch):
    """Call it to switch the back end on or off."""
    monkeypatch.setenv("FOVEAL_TRITON", "1")
    return lambda on: monkeypatch.setenv("FOVEAL_TRITON", str(int(on)))


def attend(query, keys, values, threshold=0.01, key_mask=None):
    """Checks the promise. Returns the output, its error and the exact keys."""
    index = foveal.KVIndex(keys.to(DEVICE), values.to(DEVICE))
    assert "backend=triton" in repr(index)
    mask = None if key_mask is None else key_mask.to(DEVICE)
    result = foveal.attention(
        query.to(DEVICE), index, threshold=threshold, key_mask=mask, return_exact=True
    )
    out, exact = (x.cpu() for x in result)
    expected, weights = brute_force(query, keys, values, key_mask=key_mask)
    assert not ((weights >= threshold) & ~exact).any()
    assert not (exact & ~visibility(query, keys, key_mask)).any()
    return out, relative_error(out, expected), exact


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float16, {"heads": 4, "kv_heads": 2, "dim": 128, "length": 1100}),
        (torch.bfloat16, {"heads": 3, "dim": 80, "length": 641, "queries": 2}),
        (torch.float32, {"batch": 2, "heads": 1, "dim": 5, "length": 1024}),
    ],
)
def test_picks_and_outputs_match_the_reference(triton, dtype, shape):
    query, keys, values = (x.to(dtype) for x in gaussian(**{"kv_heads": 1, "queries": 1} | shape))
    values += 1
    out, error, exact = attend(query, keys, values)
    expected, picks = reference.attention(query, keys, values, threshold=0.01)
    assert (out.dtype, out.shape) == (dtype, query.shape)
    assert relative_error(out, expected).max() < 0.01
    assert error.max() < 0.02
    assert (exact != picks).sum() < 0.1 * picks.sum() < 0.05 * picks.numel()


def test_coded_values_count(triton):
    """Nothing but the own block is picked, and values follow their keys, so means would not do."""
    query, keys, _ = gaussian(heads=1, kv_heads=1, queries=1, length=1025, sharpness=1)
    _, error, exact = attend(query, keys, keys, threshold=0.5)
    assert exact.sum() == 1
    assert error.max() < 0.1  # Means alone give about 0.9.


@pytest.mark.skipif(DEVICE == "cuda", reason="a compiled kernel keeps its constants")
def test_more_splits_than_one_pass_reads(triton, monkeypatch):
    from foveal.ops.backends.gpu import stages

    monkeypatch.setattr(stages, "STRIDE", type(stages.STRIDE)(2))
    query, keys, values = gaussian(heads=2, kv_heads=1, queries=1, length=2200, dim=16)
    values[:, :, 1280:1408] *= 10
    _, error, exact = attend(query, keys, values + 1)
    assert error.max() < 0.02
    assert exact[..., 1280:1408].all()
    assert exact.float().mean() < 0.3


def test_padding_and_blocks_whose_codes_will_not_do(triton):
    query, keys, values = gaussian(batch=2, heads=2, kv_heads=1, queries=1, length=1100, dim=32)
    key_mask = torch.ones(2, 1100, dtype=torch.bool)
    key_mask[0, :130] = key_mask[1] = False
    keys[0, :, :130] = values[0, :, :130] = math.nan
    values[0, :, 400] *= 1000
    out, error, exact = attend(query, keys, values + 1, key_mask=key_mask)
    assert error[0].max() < 0.02
    assert exact[0, ..., 130:256].all()
    assert exact[0, ..., 384:512].all()
    assert not exact[0, ..., 512:1024].all()
    assert not out[1].any()


@pytest.mark.parametrize(("length", "queries"), [(513, 2), (700, 9)])
def test_early_positions_and_prefill_are_exact(triton, length, queries):
    query, keys, values = gaussian(heads=2, kv_heads=1, queries=queries, length=length, dim=16)
    _, error, exact = attend(query, keys, values)
    dense = slice(1) if queries == 2 else slice(None)
    assert torch.equal(exact[:, :, dense], visibility(query, keys)[:, :, dense])
    assert error[:, :, dense].max() < 1e-5


@pytest.mark.parametrize("dim", [24, 64])
def test_records_are_the_cpus(triton, dim):
    _, keys, values = (x.half() for x in gaussian(length=300, dim=dim))
    index = foveal.KVIndex(keys[:, :, :100].to(DEVICE), values[:, :, :100].to(DEVICE))
    index.append(keys[:, :, 100:].to(DEVICE), values[:, :, 100:].to(DEVICE))
    triton(False)
    width = index._storage.shape.width
    sizes = [64 + 8 * width, 128, 4 * width, 64 * width, 8 * width, 64 * width]
    ours, theirs = (
        x._storage.codes[:2].cpu().split(sizes, -1) for x in (index, foveal.KVIndex(keys, values))
    )
    for part in (0, 2, 4):  # Floats, whose sums are taken in another order.
        floats = (x[part].contiguous().view(torch.float32) for x in (ours, theirs))
        torch.testing.assert_close(*floats, rtol=1e-5, atol=1e-6)
    assert (ours[1].int() - theirs[1].int()).abs().max() <= 1
    assert torch.equal(ours[3], theirs[3])
    assert torch.equal(ours[5], theirs[5])


@pytest.mark.parametrize("saved_on_gpu", [False, True])
def test_a_cache_moves_between_back_ends(triton, tmp_path, saved_on_gpu):
    plain = tiny(num_hidden_layers=1, num_key_value_heads=1)
    ids = torch.randint(VOCAB, (1, 701))
    expected = plain(ids).logits[:, -1]

    def placed(on_gpu):
        triton(on_gpu)
        return foveal.enable(plain.to(DEVICE if on_gpu else "cpu"))

    model = placed(saved_on_gpu)
    cache = foveal.Cache(model)
    model(ids[:, :700].to(model.device), cache=cache)
    cache.save(tmp_path / "cache")
    codes = cache.layers[0].storage.codes[:5].cpu()

    model = placed(not saved_on_gpu)
    cache = foveal.Cache.load(tmp_path / "cache", model)
    storage = cache.layers[0].storage
    assert storage.name == ("cpu" if saved_on_gpu else "triton")
    assert (foveal.status(model).kernel == "triton") != saved_on_gpu
    assert torch.equal(storage.codes[:5].cpu(), codes)
    logits = model(ids[:, 700:].to(model.device), cache=cache).logits[:, -1].cpu()
    assert 0 < relative_error(logits, expected.double()) < 0.03


def test_beams_follow_their_rows(triton):
    plain = tiny(num_hidden_layers=1, num_key_value_heads=1).to(DEVICE)
    ids = torch.randint(VOCAB, (1, 126), device=DEVICE)
    options = {"num_beams": 2, "max_new_tokens": 6, "do_sample": False}
    expected = plain.generate(ids, **options)
    assert torch.equal(foveal.enable(plain).generate(ids, **options), expected)
    assert foveal.status(plain).layers[0].path == "index"


@pytest.mark.parametrize(
    ("capability", "variant"), [(80, "bfloat16 3 1 80"), (90, "float32 2 2 256")]
)
def test_kernels_compile_and_no_step_waits_for_the_device(capability, variant, tmp_path):
    script = Path(__file__).parents[2] / "helpers" / "fake_gpu.py"
    settings = {"TRITON_INTERPRET": "0", "FOVEAL_TRITON": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, script, str(capability), *variant.split()],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert "backend=sdpa" in report["default"]
    names, shared = zip(*report["kernels"], strict=True)
    assert list(names) == sorted(["attend", "encode", "merge", "scan", "select"] * 2)
    assert max(shared) < 99 << 10  # What the smallest GPUs of these generations have.
