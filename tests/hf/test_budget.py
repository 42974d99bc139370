"""Models whose caches keep their exact rows in files."""

import copy
import gc
import json
import math
import os
import resource

import psutil
import pytest
import torch

import foveal
from foveal.formats import CACHE
from foveal.hf.layers import traffic_of
from foveal.ops import tensorfile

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


def overwrite(path, name, start, stop, byte=b"\0"):
    """Those bytes of a tensor; negative ones count from its end."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        span = range(*json.loads(file.read(size))[name]["data_offsets"])[start:stop]
        file.seek(8 + size + span.start)
        file.write(byte * len(span))


@pytest.mark.parametrize("has_tails", [True, False])
def test_damage_to_the_unfinished_block_is_found_on_loading(saved, has_tails):
    model, path = saved
    if not has_tails:
        with tensorfile.read(path, CACHE) as file:
            fields, tensors = {"model": file.fields["model"]}, dict(file)
        tensorfile.write(path, CACHE, fields, tensors, durable=False)
    assert foveal.Cache.load(path, model).get_seq_length() == 4000
    overwrite(path, "layers.1.values", -4, None)
    with pytest.raises(ValueError, match=r"is damaged: .* checksum"):
        foveal.Cache.load(path, model)


def test_saving_does_not_vouch_for_damage(saved, tmp_path):
    model, path = saved
    overwrite(path, "layers.0.keys", 200, 204)
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        foveal.Cache.load(path, model).save(tmp_path / "copy")
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        copy.deepcopy(foveal.Cache.load(path, model))


@pytest.mark.parametrize("oddity", ["outlier", "tiny", math.nan, math.inf])
@pytest.mark.parametrize(("part", "byte"), [("keys", b"\xff"), ("values", b"\x44")])
def test_odd_rows_raise_no_false_alarm_and_hide_no_damage(tmp_path, oddity, part, byte):
    model, path = foveal.enable(tiny(num_hidden_layers=1)), tmp_path / "cache"
    cache = foveal.Cache(model)
    model(tokens(640), cache=cache)
    index = cache.layers[0].index
    keys, values = index.keys, index.values * (1e-5 if oddity == "tiny" else 1)
    if oddity != "tiny":
        values[:, :, ::128] *= 500 if oddity == "outlier" else oddity
    index.truncate(0)
    index.append(keys, values)
    cache.save(path)
    foveal.enable(model, memory="2MB")
    torch.set_flush_denormal(True)
    try:
        assert foveal.Cache.load(path, model).layers[0].keys.shape[2] == 640
    finally:
        torch.set_flush_denormal(False)
    if not isinstance(oddity, float):
        overwrite(path, f"layers.0.{part}", 0, 4096, byte)
        with pytest.raises(ValueError, match="no longer match their codes"):
            _ = foveal.Cache.load(path, model).layers[0].keys


def test_a_stored_block_that_was_cut_survives_growth(saved):
    model, path = saved
    ids, logits = tokens(400), []
    for memory in ("9MB", None):
        cache = foveal.Cache.load(path, foveal.enable(model, memory=memory))
        cache.crop(-100)
        logits.append(model(ids, cache=cache).logits)
    assert torch.equal(*logits)


def test_a_file_that_is_replaced_while_it_opens_is_not_read_in_place(saved):
    _, path = saved
    with tensorfile.read(path, CACHE) as file:
        tensorfile.write(path, CACHE, {}, {"layers.0.keys": torch.ones(1, 1, 1, 16)}, durable=False)
        assert file.locate("layers.0.keys") is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_cannot_spoil_its_parents_cache(set_threads):
    set_threads(1)
    model, ids = foveal.enable(tiny(), memory="2MB"), tokens(600)
    cache = model(ids, use_cache=True).cache
    if (child := os.fork()) == 0:
        try:
            model(ids[:, :200], cache=cache)
        except ValueError as error:
            os._exit(0 if "after a fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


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
    with pytest.raises(ValueError, match=r"4,000 tokens needs at least 3MB"):
        foveal.enable(model, memory=600)(tokens(4000))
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
