"""A conversation that outgrows the window, changes its documents or model, or is restored."""

import json
from pathlib import Path

import pytest

import foveal
from foveal.documents.document import paged
from foveal.errors import FovealError
from foveal.session.coverage import Dropped

from helpers.files import make
from helpers.sessions import FACTS, WINDOW, ask, filed, library, read_again, watch_prompts
from helpers.text import prose


def numbered(number):
    return f"Q{number}: {prose(150)}?"


def names(documents):
    return [document.name for document in documents]


def test_a_long_chat_drops_its_oldest_turns_seldom_and_says_so(narrow, prompts):
    session = foveal.Session(narrow, library(200))
    answers = [ask(session, numbered(number)) for number in range(24)]
    assert session.turns == tuple(answers)
    assert 2 <= sum(answer.dropped is not None for answer in answers) <= 5
    gone = 0
    for number, (answer, prompt) in enumerate(zip(answers, prompts, strict=True)):
        gone += answer.dropped.turns if answer.dropped else 0
        assert [n for n in range(24) if f"Q{n}:" in prompt] == [*range(gone, number + 1)]
        assert answer.prompt_tokens + 3 <= WINDOW
        kept = answer.read.tokens if answer.dropped else answers[number - 1].prompt_tokens
        assert number == 0 or answer.cached_tokens >= kept
    last = max(number for number, answer in enumerate(answers) if answer.dropped)
    assert f"the oldest {answers[last].dropped.turns} turns" in answers[last].dropped.line()
    while len(session.turns) > last:
        session.undo()
    assert ask(session, numbered(last)).dropped == answers[last].dropped


def test_old_passages_go_before_any_turn(narrow, prompts):
    session = foveal.Session(narrow, library(), passage_tokens=400)
    answers = [ask(session, fact) for fact in FACTS.values()]
    assert [answer.dropped for answer in answers] == [
        None,
        None,
        Dropped(0, answers[1].read.passages),
    ]
    assert all(f"{fact}<end>" in prompts[-1] for fact in FACTS.values())
    assert answers[2].read.tokens <= 400


def test_documents_come_and_go_with_the_turns_kept(narrow, prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "src/b.txt", "src/c.txt", "src/deep/d.txt", "other/a.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"Text of <{name}>.")
    session = foveal.Session(narrow, "a.txt")
    first = ask(session, "Why?")
    assert names(session.add("src")) == ["src/b.txt", "src/c.txt", "src/deep/d.txt"]
    assert names(session.drop("src/deep", tmp_path / "src/b.txt")) == [
        "src/b.txt",
        "src/deep/d.txt",
    ]
    assert session.add("./a.txt") == ()
    ask(session, "How?")
    assert [f"<{x}>" in prompts[-1] for x in ("a.txt", "src/b.txt", "src/c.txt")] == [1, 0, 1]
    assert (session.turns[0], "Why?" in prompts[-1]) == (first, True)
    for mistake in (lambda: session.add("none.txt"), lambda: session.drop("a.txt", "none.txt")):
        with pytest.raises(FovealError, match=r"none\.txt"):
            mistake()
    assert names(session.documents) == ["a.txt", "src/c.txt"]
    assert names(session.add("src")) == ["src/b.txt", "src/deep/d.txt"]
    session.drop("src")
    session.add("other/a.txt")
    assert session.sources == ("a.txt", "other/a.txt")
    assert names(session.documents) == [f"{tmp_path.name}/a.txt", "other/a.txt"]


def test_a_dropped_document_stays_out_when_its_name_changes(narrow, tmp_path):
    for side in "xy":
        make(tmp_path / side / "src", {"open.txt": f"Open {side}.", "shut.md": f"Shut {side}."})
    session = foveal.Session(narrow, tmp_path / "x/src")
    session.drop("src/shut.md")
    session.add(tmp_path / "y/src")
    assert names(session.documents) == ["x/src/open.txt", "y/src/open.txt", "y/src/shut.md"]
    session.drop(tmp_path / "y/src")
    resumed = foveal.Session(narrow, session.sources)
    resumed.restore(session.state())
    session.change(exclude="*.md")
    session.change(exclude=())
    assert names(session.documents) == names(resumed.documents) == ["src/open.txt"]
    assert names(session.add(tmp_path / "x/src")) == ["src/shut.md"]


def test_a_page_range_goes_with_its_last_file(narrow):
    a, b, c = (paged(f"{name}.pdf", ["One.", "Two.", "Three."]) for name in "abc")
    session = foveal.Session(narrow, [a, b, c], pages=["1", "a.pdf:2", "c.pdf:3"])
    session.drop("a.pdf")
    session.add(foveal.Document("d", "Four."))
    assert [x.text for x in session.documents] == ["One.", "Three.", "Four."]
    session.drop("b.pdf")
    resumed = foveal.Session(narrow, session.sources, pages=session.settings.pages)
    assert [x.text for x in resumed.documents] == ["Three.", "Four."]


def test_a_dropped_document_takes_its_passages_along(narrow, prompts):
    session = foveal.Session(narrow, library(), passage_tokens=280)
    assert "vault.txt" in names(x.document for x in ask(session, "The zebra vault?").excerpts)
    session.drop("vault.txt")
    assert ask(session, "The zebra vault?").read.total_files == 2
    assert "vault.txt" not in prompts[-1]


def test_the_model_and_settings_change_with_the_turns_kept(narrow, small_folder, monkeypatch):
    session = foveal.Session(narrow, library(1500))
    assert ask(session, "Why?").read.mode == "passages"
    for mistake, cause in [
        ({"sistem": "a"}, "no setting named sistem"),
        ({"model": "/none", "system": "Be odd."}, "/none"),
        ({"threshold": 2}, "softmax weight"),
        ({"encoding": "none"}, "encoding"),
    ]:
        with pytest.raises(FovealError, match=cause):
            session.change(**mistake)
    session.change(threshold=narrow.threshold, reasoning=False)
    assert (session.model, session.settings.system) == (narrow, None)
    session.change(small_folder, system="Be brief.", threshold=0)
    prompts = watch_prompts(session.model, monkeypatch)
    assert ask(session, "How?").read.mode == "whole"
    assert all(text in prompts[0] for text in ("Be brief.", "Why?", "How?"))
    assert (session.model.weights, session.model.cache, session.model.threshold) == (
        "float32",
        0,
        0,
    )


def test_a_restored_session_makes_the_same_prompt(narrow, prompts):
    documents = [*library(), filed("spare.txt", 4, 200)]
    session, other = (foveal.Session(narrow, documents, passage_tokens=400) for _ in "ab")
    session.drop("spare.txt")
    other.drop("spare.txt")
    for fact in FACTS.values():
        ask(session, fact, schema={"enum": [1]})
    state = json.loads(json.dumps(session.state()))
    other.restore(state)
    assert other.state() == state
    assert [(x.text, x.read, x.dropped, x.parsed) for x in other.turns] == [
        (x.text, x.read, x.dropped, 1) for x in session.turns
    ]
    assert ask(session, "And?").text == ask(other, "And?").text
    assert prompts[-1] == prompts[-2]

    edited = [foveal.Document(x.name, x.text.replace("e", "E")) for x in library()]
    changed = foveal.Session(narrow, edited)
    changed.restore(state)
    assert [turn["passages"] for turn in changed.state()["turns"]] == [[]] * 3


def test_bare_turns_are_restored_and_bad_ones_refused(narrow, prompts):
    session = foveal.Session(narrow)
    session.restore({"turns": [{"question": "Who?", "text": "Ada.", "turns_from": 7}]})
    ask(session, "Why?")
    assert "Who?<end>\n<start>assistant\nAda." in prompts[0]
    for bad in (None, {}, {"turns": [{"text": "a"}]}, {"turns": [{"question": 1, "text": ""}]}):
        with pytest.raises(FovealError, match="not a session's state"):
            session.restore(bad)
    assert len(session.turns) == 2


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_changed_set_reads_only_from_the_change_on(save_tiny, family):
    folder = save_tiny(family)
    a, b, c, d = (filed(f"{name}.txt", at, 1800) for at, name in enumerate("abcd"))

    def new(*documents, **options):
        """As in another process."""
        return ask(foveal.Session(folder, documents, weights="float32", **options), "Why?")

    def tokens(*documents):
        return sum(len(model.opened.tokenizer.encode(x.text)) + 15 for x in documents)

    model = foveal.SharedModel(folder, weights="float32", cache=False)
    session = foveal.Session(model, [a, b])
    session.read()
    session.add(c)
    assert read_again(ask(session, "Why?")) < tokens(c) + 20
    new(a, b, c)
    for documents, changed in [((a, b, c, d), [d]), ((a, b), []), ((a, c), [c])]:
        answer = new(*documents)
        assert read_again(answer) < tokens(*changed) + 20
        assert answer.text == ask(foveal.Session(model, documents), "Why?").text

    arranged = new(d, c, b, a, any_order=True)
    assert (names(x.document for x in arranged.excerpts), read_again(arranged)) == (
        names([a, b, c, d]),
        1,
    )
    assert names(x.document for x in new(d, b, a, any_order=True).excerpts) == names([a, b, d])
    assert names(x.document for x in new(b, a).excerpts) == names([b, a])
