"""Models whose caches keep their exact rows in files."""

import copy
import gc
import os
import random
import resource

import psutil
import pytest
import torch

import foveal
from foveal.errors import FovealError
from foveal.formats import CACHE
from foveal.hf.caching.layers import traffic_of
from foveal.ops import tensorfile

from helpers.caches import bytes_of, filled, flipped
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
    settings = {"weights": "rot8", "threshold": 0.01, "cache_dtype": None}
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

    cache = foveal.Cache.load(tmp_path / "first", foveal.enable(model, memory="1.1MB"))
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
@pytest.mark.parametrize("damage", ["cut short", "fails its checksum"])
def test_damage_under_an_open_cache_is_an_error(saved, damage, count):
    model, path = saved
    cache, size = foveal.Cache.load(path, model), path.stat().st_size
    os.truncate(path, size // 2)
    if damage != "cut short":
        os.truncate(path, size)
    with pytest.raises(ValueError, match=f"cannot read {path}: .*{damage}"):
        model(tokens(count), cache=cache)


def overwrite(path, name, start, stop):
    """Zeroes those bytes of a tensor; negative ones count from its end."""
    span = bytes_of(path, name)[start:stop]
    with path.open("r+b") as file:
        file.seek(span.start)
        file.write(bytes(len(span)))


def without_row_checksums(path):
    """As the first release wrote caches, and as the prefix store writes segments."""
    with tensorfile.read(path, CACHE) as file:
        tensors = {name: file[name] for name in file if not name.endswith("row_checksums")}
    tensorfile.write(path, CACHE, file.fields, tensors, durable=False)


@pytest.mark.parametrize("row_checksums", [True, False])
def test_damage_to_the_unfinished_block_is_found_on_loading(saved, row_checksums):
    model, path = saved
    if not row_checksums:
        without_row_checksums(path)
    assert foveal.Cache.load(path, model).get_seq_length() == 4000
    overwrite(path, "layers.1.values", -4, None)
    with pytest.raises(ValueError, match=r"is damaged: .* checksum"):
        foveal.Cache.load(path, model)


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("row_checksums", [True, False])
def test_a_flipped_bit_gives_an_error_or_the_same_logits(tmp_path, row_checksums, count):
    model, path, ids = foveal.enable(tiny()), tmp_path / "cache", tokens(count)
    filled(model, tokens(768)).save(path)
    if not row_checksums:
        without_row_checksums(path)
    expected = model(ids, cache=foveal.Cache.load(path, model)).logits
    foveal.enable(model, memory="1MB")
    dice, errors = random.Random(0), 0
    for _ in range(30):
        cache = foveal.Cache.load(path, model)
        name = f"layers.{dice.randrange(2)}.{dice.choice(['keys', 'values'])}"
        with flipped(path, dice.choice(bytes_of(path, name)), dice.randrange(8)):
            try:
                assert torch.equal(model(ids, cache=cache).logits, expected)
            except FovealError as error:
                errors += f"{path}: a row fails its checksum" in str(error)
            if not row_checksums:
                with pytest.raises(FovealError, match="is damaged"):
                    foveal.Cache.load(path, model)
    assert errors == 30 if count == 100 else 0 < errors < 30  # One token picks few of the rows.


def test_a_file_without_row_checksums_is_checked_in_pieces_and_stays_in_place(saved, monkeypatch):
    model, path = saved
    ids, sizes, preadv = tokens(3), [], os.preadv
    expected = model(ids, cache=foveal.Cache.load(path, model)).logits
    without_row_checksums(path)
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(len(args[1][0])) or preadv(*args))
    cache = foveal.Cache.load(path, model)
    assert max(sizes) < 0.6 * 2 * 4000 * 128 < sum(sizes) / 4
    assert os.fstat(cache.layers[0].host.paged.spill.descriptor).st_size == 0
    assert torch.equal(model(ids, cache=cache).logits, expected)


def test_saving_does_not_vouch_for_damage(saved, tmp_path):
    model, path = saved
    overwrite(path, "layers.0.keys", 200, 204)
    with pytest.raises(ValueError, match=f"{path}: a row fails its checksum"):
        foveal.Cache.load(path, model).save(tmp_path / "copy")
    with pytest.raises(ValueError, match=f"{path}: a row fails its checksum"):
        copy.deepcopy(foveal.Cache.load(path, model))


def test_a_stored_block_that_was_cut_survives_growth(saved):
    model, path = saved
    ids, logits = tokens(400), []
    for memory in ("9MB", None):
        cache = foveal.Cache.load(path, foveal.enable(model, memory=memory))
        cache.crop(-100)
        logits.append(model(ids, cache=cache).logits)
    assert torch.equal(*logits)


def test_a_file_that_is_replaced_while_it_is_open_is_still_the_one_read_in_place(saved):
    _, path = saved
    with tensorfile.read(path, CACHE) as file:
        tensorfile.write(path, CACHE, {}, {"layers.0.keys": torch.ones(1, 1, 1, 16)}, durable=False)
        rows = file.arrays.locate("layers.0.keys").read_from(0)
        assert rows.shape[2] > 1
        assert torch.equal(torch.from_numpy(rows), file["layers.0.keys"])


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
    model = tiny("mistral", sliding_window=24)
    with pytest.raises(ValueError, match="needs layers that the index serves"):
        foveal.enable(model, memory="1GB")
    assert not foveal.status(model).enabled


def test_a_folder_that_cannot_hold_the_rows(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "file" / "below"))
    with pytest.raises(ValueError, match=r"cannot keep the cache's rows in .*FOVEAL_CACHE_DIR"):
        foveal.enable(tiny(), memory="1GB")(tokens(5))
