"""Sessions under a memory budget, with the prefix store read in place."""

import os

import pytest

import foveal
from foveal.hf.layers import traffic_of

from helpers.models import SMOL
from helpers.text import prose

pytestmark = pytest.mark.pretrained

NOTES = foveal.Document("notes.txt", prose(4300))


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
    assert traffic_of(session._reader.cache).held > 0


def test_turns_and_undo_inside_a_stored_block(folder):
    expected = answers(foveal.Session(folder, NOTES))
    session = foveal.Session(folder, NOTES, memory="2MB")
    assert answers(session) == expected
    session._turn_to([foveal.Document("notes.txt", prose(3000))], None)
    assert answers(session) == answers(foveal.Session(folder, session._documents, cache=False))


def test_the_rows_go_to_the_sessions_folder_and_leave_nothing(folder, tmp_path):
    session = foveal.Session(folder, NOTES, cache=tmp_path / "mine", memory="2MB")
    session.read()
    descriptor = session._reader.cache.layers[0].storage._spill.descriptor
    assert os.fstat(descriptor).st_nlink == 0
    assert session._reader.cache.layers[0].budget.folder == tmp_path / "mine"


def test_a_small_budget_is_refused_before_anything_is_read(folder, store):
    session = foveal.Session(folder, NOTES, memory="0.1MB")
    for call in (session.read, lambda: session.stream("Why?")):
        with pytest.raises(ValueError, match=r"tokens needs at least 1MB .* budget is 0\.1MB"):
            call()
    assert not list(store.glob("*.safetensors"))


def test_a_segment_that_shrinks_is_an_error_once(folder, store):
    expected = answers(foveal.Session(folder, NOTES))
    session = foveal.Session(folder, NOTES, memory="2MB")
    session.read()
    (first,) = store.glob("*-0-512-*")
    os.truncate(first, 100)
    with pytest.raises(ValueError, match=f"cannot read {first}: it has been cut short"):
        session.ask("Why?")
    assert not first.exists()
    assert answers(session) == expected


def test_clearing_the_store_does_not_disturb_a_session(folder, store):
    expected = answers(foveal.Session(folder, NOTES))
    session = foveal.Session(folder, NOTES, memory="2MB")
    session.read()
    for file in store.glob("*.safetensors"):
        file.unlink()
    assert answers(session) == expected
