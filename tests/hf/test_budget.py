"""Models whose caches keep their exact rows in files."""

import gc
import os
import resource

import psutil
import pytest
import torch

import foveal
from foveal.hf.layers import traffic_of

from helpers.models import CACHES, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore:the memory budget leaves little room")
GREEDY = {"max_new_tokens": 12, "do_sample": False, "output_logits": True}


def generate(model, ids, **options):
    out = model.generate(ids, **GREEDY, return_dict_in_generate=True, **options)
    return out.sequences, torch.stack(out.logits)


def assert_identical(ours, theirs):
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_native_layers_give_the_same_bits(reload, options):
    plain, ids = tiny("granitemoe"), tokens(1020)
    settings = {"weights": "int8", "threshold": 0.01, "cache_dtype": None}
    expected = generate(reload(plain, **settings), ids, **options)
    model = reload(plain, **settings, memory="1.2MB")
    assert_identical(generate(model, ids, **options), expected)
    assert foveal.status(model).unfused_reason is None


@pytest.mark.parametrize("kind", ["index", "padded index", "sliding", "linear"])
def test_a_saved_cache_opens_under_a_budget_and_saves_again(tmp_path, kind):
    family, changes = CACHES[kind]
    model, ids = foveal.enable(tiny(family, **changes)), tokens(1300, batch=2)
    cache = foveal.Cache(model)
    model(ids[:, :1200], cache=cache)
    cache.save(tmp_path / "first")
    expected = generate(model, ids, cache=cache)

    cache = foveal.Cache.load(tmp_path / "first", foveal.enable(model, memory="1MB"))
    assert {layer.storage.name for layer in cache.layers if hasattr(layer, "storage")} == {"file"}
    cache.save(tmp_path / "first")  # Over the file that it is reading.
    assert_identical(generate(model, ids, cache=cache), expected)
    again = foveal.Cache.load(tmp_path / "first", foveal.enable(model))
    assert_identical(generate(model, ids, cache=again), expected)


@pytest.fixture
def saved(tmp_path):
    model, path = foveal.enable(tiny(head_dim=64, initializer_range=0.1)), tmp_path / "cache"
    cache = foveal.Cache(model)
    model(tokens(4000), cache=cache)
    cache.save(path)
    return foveal.enable(model, memory="3MB"), path


def test_a_saved_cache_is_not_read_whole(saved):
    model, path = saved
    foveal.Cache.load(path, model)  # Whatever this imports is read too.
    before = psutil.Process().io_counters()
    cache = foveal.Cache.load(path, model)
    after = psutil.Process().io_counters()
    assert after.read_chars - before.read_chars < 0.3 * path.stat().st_size
    assert after.write_chars - before.write_chars < 10_000
    path.unlink()
    model(tokens(1), cache=cache)
    assert 0 < traffic_of(cache).bytes_read < 0.2 * 4000 * 256 * 4


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("damage", ["cut short", "no longer match their codes"])
def test_damage_under_an_open_cache_is_an_error(saved, damage, count):
    model, path = saved
    cache, size = foveal.Cache.load(path, model), path.stat().st_size
    os.truncate(path, size // 2)
    if damage != "cut short":
        os.truncate(path, size)
    with pytest.raises(ValueError, match=f"cannot read {path}: .*{damage}"):
        model(tokens(count), cache=cache)


def test_files_are_closed_and_rows_are_copied_when_descriptors_run_short(saved):
    model, path = saved
    gc.collect()
    before, ids = psutil.Process().num_fds(), tokens(1)
    expected = model(ids, cache=foveal.Cache.load(path, model)).logits
    gc.collect()
    assert psutil.Process().num_fds() == before
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 30, limits[1]))
    try:
        cache = foveal.Cache.load(path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    os.truncate(path, 0)
    assert torch.equal(model(ids, cache=cache).logits, expected)


def test_the_size_that_a_refusal_names_is_enough(saved):
    model, path = saved
    with pytest.raises(ValueError, match=r"4,000 tokens needs at least 3MB"):
        foveal.Cache.load(path, foveal.enable(model, memory="1MB"))
    with pytest.raises(ValueError, match=r"4,000 tokens needs at least 3MB"):
        model(tokens(4000))
    assert foveal.enable(model, memory="3MB")(tokens(4000)).logits.isfinite().all()


@pytest.mark.parametrize("memory", ["lots", -1, 1.5, True])
def test_bad_sizes(memory):
    with pytest.raises(ValueError, match="memory takes"):
        foveal.enable(tiny(), memory=memory)


def test_a_model_without_an_index_takes_no_budget():
    model = tiny("gemma2")
    with pytest.raises(ValueError, match="needs layers that the index serves"):
        foveal.enable(model, memory="1GB")
    assert not foveal.status(model).enabled


def test_a_folder_that_cannot_hold_the_rows(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "file" / "below"))
    with pytest.raises(ValueError, match=r"cannot keep the cache's rows in .*FOVEAL_CACHE_DIR"):
        foveal.enable(tiny(), memory="1GB")(tokens(5))
