"""Sessions under a memory budget, with the prefix store read in place."""

import errno
import os
import tempfile

import pytest

import foveal
from foveal.host import tensorfile

from helpers.caches import bytes_of, flipped
from helpers.models import SMOL
from helpers.text import prose

pytestmark = pytest.mark.pretrained

NOTES = foveal.Document("notes.txt", prose(4300))


def sequence_of(session):
    (sequence,) = session.model.engine.pool._idle
    return sequence


def answers(session):
    return [session.ask(question, max_new_tokens=8).text for question in ("Why?", "And then?")]


def test_a_real_model_answers_alike_whoever_stored_the_prefix(tmp_path):
    notes = foveal.Document("notes.txt", prose(4600))
    found = []
    for memory in ("40MB", None, "40MB"):
        session = foveal.Session(SMOL, notes, memory=memory)
        found.append(session.ask("What does assert do?", max_new_tokens=12))
    assert found[0].text == found[1].text == found[2].text != ""
    assert found[1].exact_fraction == found[2].exact_fraction < 0.3
    assert found[2].cached_tokens == found[2].prompt_tokens - 1 > 1024
    assert sequence_of(session).cache.index(5).paged.traffic.held > 0


def test_turns_and_undo_inside_a_stored_block(folder):
    expected = answers(foveal.Session(folder, NOTES))
    session = foveal.Session(folder, NOTES, memory="2MB")
    assert answers(session) == expected
    session.reset()
    session.drop("notes.txt")
    session.add(foveal.Document("notes.txt", prose(3000)))
    assert answers(session) == answers(foveal.Session(folder, session.documents, cache=False))


def test_the_rows_go_to_the_sessions_folder_and_leave_nothing(folder, tmp_path):
    session = foveal.Session(folder, NOTES, cache=tmp_path / "mine", memory="2MB")
    session.read()
    pages = sequence_of(session).cache.index(0).paged
    assert os.fstat(pages.spill.descriptor).st_nlink == 0
    assert pages.budget.folder == tmp_path / "mine"


def test_a_small_budget_is_refused_before_anything_is_read(folder, store):
    session = foveal.Session(folder, NOTES, memory="0.1MB")
    for call in (session.read, lambda: session.stream("Why?")):
        with pytest.raises(ValueError, match=r"tokens needs at least 1MB .* budget is 0\.1MB"):
            call()
    assert not list(store.glob("*.safetensors"))


@pytest.mark.parametrize("writing", [False, True])
def test_a_segment_that_shrinks_in_use_is_read_again(folder, store, writing):
    foveal.Session(folder, NOTES).read()
    expected = foveal.Session(folder, NOTES, cache=False).ask("Why?", max_new_tokens=8).text
    session = foveal.Session(folder, NOTES, memory="2MB")
    session.read()
    stream = session.stream("Why?", max_new_tokens=8)
    begun = next(stream) if writing else ""
    (first,) = store.glob("*-0-512-*")
    os.truncate(first, 100)
    with pytest.warns(UserWarning, match=f"reading again .* {first} is damaged"):
        assert begun + "".join(stream) == expected


def test_one_failure_removes_every_damaged_segment_and_no_other(folder, store):
    notes = foveal.Document("notes.txt", prose(4700))
    session = foveal.Session(folder, notes, memory="2MB")
    expected = session.ask("Why?", max_new_tokens=4).text
    segments = sorted(store.glob("*.safetensors"), key=lambda path: int(path.name.split("-")[1]))
    assert len(segments) == 3
    session = foveal.Session(folder, notes, memory="2MB")
    session.read()
    for path in segments[:2]:
        size = path.stat().st_size
        os.truncate(path, size // 3)
        os.truncate(path, size)
    sound = segments[2].stat().st_ino
    with pytest.warns(UserWarning, match="reading again"):
        assert session.ask("Why?", max_new_tokens=4).text == expected
    assert segments[2].stat().st_ino == sound
    again = foveal.Session(folder, notes).ask("Why?", max_new_tokens=4)
    assert (again.text, again.cached_tokens) == (expected, again.prompt_tokens - 1)


@pytest.mark.filterwarnings("ignore:the prefix store cannot keep")
def test_a_full_disk_does_not_cost_the_store_its_segments(folder, store, monkeypatch):
    foveal.Session(folder, NOTES).read()
    stored = set(store.glob("*.safetensors"))

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(ValueError, match="No space left"):
        foveal.Session(folder, NOTES, memory="2MB").read()
    assert set(store.glob("*.safetensors")) == stored


def test_a_shortage_of_descriptors_does_not_cost_it_them_either(folder, store, monkeypatch):
    foveal.Session(folder, NOTES).read()
    stored = {path: path.stat().st_ino for path in store.glob("*.safetensors")}

    def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    session = foveal.Session(folder, NOTES, memory="2MB")
    session.read()
    monkeypatch.setattr(tensorfile, "_read_header", exhausted)
    with pytest.warns(UserWarning, match="Too many open files"):
        sequence_of(session).discard_damaged()
    assert {path: path.stat().st_ino for path in store.glob("*.safetensors")} == stored


def test_the_longest_answer_counts(folder):
    session = foveal.Session(folder, memory="0.15MB")
    assert session.ask("Why?", max_new_tokens=2).new_tokens == 2
    with pytest.raises(ValueError, match="1,200 tokens needs"):
        session.stream("Why?", max_new_tokens=5000)


def test_clearing_the_store_does_not_disturb_a_session(folder, store):
    expected = answers(foveal.Session(folder, NOTES))
    session = foveal.Session(folder, NOTES, memory="2MB")
    session.read()
    for file in store.glob("*.safetensors"):
        file.unlink()
    assert answers(session) == expected


def test_one_flipped_bit_in_a_segment_is_a_miss(folder, store):
    expected = answers(foveal.Session(folder, NOTES))
    (first,) = store.glob("*-0-512-*")
    lost = pytest.warns(UserWarning, match="reading again .* fail their checksum")
    with flipped(first, bytes_of(first, "layers.1.values")[5000], 0), lost:
        assert answers(foveal.Session(folder, NOTES, memory="2MB")) == expected
