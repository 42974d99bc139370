"""Whatever happens to a source or to its prepared model, the answer is the source's."""

import errno
import json
import mmap
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save

from foveal import progress
from foveal.errors import FovealError
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.loading.prepared import manifest
from foveal.loading.prepared.folder import PreparedFolder

from helpers.hub import cache_as

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
same = np.testing.assert_array_equal


def negate_head(folder):
    """In place, and with the file's size and time kept. Each logit changes its sign."""
    file = folder / "model.safetensors"
    before, tensors = file.stat(), load_file(file)
    data = save(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, {"format": "pt"})
    with file.open("r+b") as opened:
        opened.write(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def is_negated(found, original):
    return np.allclose(found, -original, atol=0.05 * original.std())


def when_saving(action):
    """Calls `action` once, in the middle of the first write of weights.bin."""
    pending = [action]
    return progress.listening(
        lambda step: step.name == "Saving the weights" and step.done and pending and pending.pop()()
    )


@pytest.mark.parametrize("how", ["file", "file's link", "folder's link", "hub's ref", "shard"])
def test_changed_weights_are_prepared_again(source, tmp_path, prepared, logits, monkeypatch, how):
    other = shutil.copytree(source, tmp_path / "other")
    negate_head(other)
    name, weights, link = source, source / "model.safetensors", tmp_path / "link"
    if how == "file's link":
        link.symlink_to(weights.rename(tmp_path / "blob"))
        weights.symlink_to(link)
    elif how == "folder's link":
        (name := link).symlink_to(source)
    elif how == "hub's ref":
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        cache_as(tmp_path, name := "us/model", other, commit="b" * 40)
        cache_as(tmp_path, name, source)
    elif how == "shard":
        index = {
            "metadata": {},
            "weight_map": dict.fromkeys(load_file(weights), f"in/{weights.name}"),
        }
        (source / "model.safetensors.index.json").write_text(json.dumps(index))
        (source / "in").mkdir()
        weights.rename(source / "in" / weights.name)
    first = logits(name)
    if "link" in how:
        link.unlink()
        link.symlink_to(other if name == link else other / weights.name)
    elif how == "hub's ref":
        (tmp_path / "models--us--model/refs/main").write_text("b" * 40)
    else:
        negate_head(source / "in" if how == "shard" else source)
    assert is_negated(logits(name), first)
    assert len(list(prepared.iterdir())) == (2 if how == "folder's link" else 1)


def test_only_the_models_own_files_and_the_versions_count(source, logits, loads, monkeypatch):
    logits(source)
    (source / "notes.txt").write_text("A note.")
    logits(source)
    assert len(loads) == 1
    (source / "chat_template.jinja").unlink()
    assert open_model(str(source), "rot8").tokenizer.chat_template is None
    logits(source)
    (source / "added_tokens.json").write_text("{}")
    logits(source)
    assert len(loads) == 3
    newer = manifest._versions() | {"transformers": "99"}
    assert {"foveal", "transformers"} <= manifest._versions().keys()
    monkeypatch.setattr(manifest, "_versions", lambda: newer)
    logits(source)
    assert len(loads) == 4


def test_a_change_while_loading_is_refused(source, prepared, logits, monkeypatch):
    load = Checkpoint.model
    monkeypatch.setattr(
        Checkpoint, "model", lambda *args, **kw: (load(*args, **kw), negate_head(source))[0]
    )
    with pytest.raises(FovealError, match="changed while it was opening"):
        logits(source)
    assert not prepared.exists()


def test_a_change_while_saving_is_seen_by_the_next_run(source, logits):
    with when_saving(lambda: negate_head(source)):
        first = logits(source)
    assert is_negated(logits(source), first)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(("weights.bin", at) for at in (0.0, 0.3, 0.6, 0.9999, "cut", "empty", "gone")),
        *((name, how) for name in ("tokenizer.json", "model.json") for how in (0.5, "cut", "gone")),
    ],
)
def test_a_damaged_model_is_prepared_again(small_folder, prepared, logits, loads, name, damage):
    expected = logits(small_folder)
    [file] = prepared.glob(f"*/{name}")
    data, before = bytearray(file.read_bytes()), file.stat()
    file.unlink()
    if damage == "gone":
        same(logits(small_folder), expected)
    else:
        if isinstance(damage, float):
            data[int(damage * len(data))] ^= 1
        file.write_bytes({"cut": data[:-64], "empty": b""}.get(damage, data))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.warns(UserWarning, match=f"{name} is damaged"):
            same(logits(small_folder), expected)
    same(logits(small_folder), expected)
    assert len(loads) == 2


def test_another_models_files_are_not_taken(source, small_folder, prepared, logits):
    negate_head(source)
    expected = logits(source)
    [own] = prepared.iterdir()
    logits(small_folder)
    shutil.rmtree(own)
    next(prepared.iterdir()).rename(own)
    with pytest.warns(UserWarning, match="holds another model"):
        same(logits(source), expected)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("full", "No space left"),
        ("nearly full", "of free space"),
        ("not a folder", "File exists"),
        ("foreign", "another user"),
        ("cleared", "No such file"),
    ],
)
def test_a_model_that_cannot_be_kept_runs_from_memory(
    small_folder, prepared, logits, monkeypatch, fault, cause
):
    expected = logits(small_folder)
    size = sum(file.stat().st_size for file in prepared.glob("*/*"))
    if fault != "foreign":
        shutil.rmtree(prepared)

    def fail():
        if fault == "cleared":
            return shutil.rmtree(prepared)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "nearly full":
        disk = SimpleNamespace(total=10**12, free=1.5 * size)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    elif fault == "not a folder":
        prepared.touch()
    elif fault == "foreign":
        monkeypatch.setattr(os, "getuid", lambda: prepared.stat().st_uid + 1)
    with when_saving(fail), pytest.warns(UserWarning, match=f"cannot keep the prepared.*{cause}"):
        same(logits(small_folder), expected)
    assert len(list(prepared.glob("*"))) == (fault == "foreign")


def test_another_users_model_in_our_folder_is_not_used(small_folder, prepared, logits, monkeypatch):
    logits(small_folder)
    [model] = prepared.iterdir()
    origin, stat = manifest.Origin.of(str(small_folder), "rot8"), Path.stat

    def with_another_owner(path, **options):
        info = stat(path, **options)
        return os.stat_result((*info[:4], info.st_uid + 1, *info[5:])) if path == model else info

    assert PreparedFolder().find(origin)
    monkeypatch.setattr(Path, "stat", with_another_owner)
    assert PreparedFolder().find(origin) is None


def test_a_lack_of_memory_is_not_taken_for_a_missing_model(small_folder, logits, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    logits(small_folder)
    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MemoryError, match="cannot map the weights"):
        open_model(str(small_folder), "rot8")


def test_an_interrupt_leaves_nothing(small_folder, prepared, logits):
    def interrupt():
        raise KeyboardInterrupt

    with when_saving(interrupt), pytest.raises(KeyboardInterrupt):
        logits(small_folder)
    assert not list(prepared.iterdir())


def test_two_first_runs_at_once_leave_one_model(small_folder, prepared, logits, loads):
    others = []
    with when_saving(lambda: others.append(open_model(str(small_folder), "rot8").load(0)[0])):
        expected = logits(small_folder)
    same(logits(others[0]), expected)
    same(logits(small_folder), expected)
    assert (len(loads), len(list(prepared.iterdir()))) == (2, 1)


def test_a_model_outlives_its_folder(small_folder, prepared, logits, loads):
    expected = logits(small_folder)
    opened = open_model(str(small_folder), "rot8")
    shutil.rmtree(prepared)
    same(logits(opened.load(0)[0]), expected)
    assert len(loads) == 1


def test_dead_drafts_and_models_without_a_source_are_removed(
    source, small_folder, prepared, logits
):
    logits(source)
    [orphan] = prepared.iterdir()
    shutil.rmtree(source)
    for name in (".draft-dead", ".draft-live", "not ours"):
        (prepared / name).mkdir()
        (prepared / name / "weights.bin").touch()
        os.utime(prepared / name, (0, 0))
    os.utime(prepared / ".draft-dead/weights.bin", (0, 0))
    logits(small_folder)
    assert not orphan.exists()
    assert sorted(x.name for x in prepared.iterdir() if len(x.name) < 32) == [
        ".draft-live",
        "not ours",
    ]


def test_the_folder_is_private(small_folder, prepared, logits):
    prepared.mkdir(0o777)
    logits(small_folder)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (prepared, *prepared.rglob("*")))
