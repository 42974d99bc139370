"""Chats are users' data: they resume exactly, stay private, and are never lost."""

import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from fpdf import FPDF

from foveal.cli.chat import folder, loop
from foveal.cli.chat.saver import Saver
from foveal.errors import FovealError

from helpers.files import make
from helpers.text import prose

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "chat.json"


@pytest.fixture
def at_a_terminal(monkeypatch):
    """The piped lines are taken as typed ones."""
    monkeypatch.setattr(loop, "is_interactive", lambda: True)
    monkeypatch.setattr(
        loop, "_messages", lambda *_: (line.strip() for line in loop.sys.stdin.readlines())
    )


def questions(chats):
    """Each saved chat's, by name."""
    saved = {path.stem: json.loads(path.read_text()) for path in chats.glob("*.json")}
    return {k: [turn["question"] for turn in v["conversation"]["turns"]] for k, v in saved.items()}


def chat_about(*asked):
    turns = [{"question": question, "text": "Yes."} for question in asked]
    return replace(folder.load(FIXTURE), conversation={"turns": turns})


@pytest.mark.parametrize("reading", [[], ["--passages", "--passage-tokens", 400]])
def test_a_resumed_chat_has_the_same_prompt(talk, reading, monkeypatch, small_folder):
    monkeypatch.setenv("FOVEAL_EMBEDDER", "none")
    Path("notes").mkdir()
    for name, text in {"a.txt": prose(900), "b.txt": "Short.", "c.txt": "Dropped."}.items():
        Path("notes", name).write_text(text)
    options = "notes", "--system", "Be brief.", "-m", os.path.relpath(small_folder), *reading
    before = talk("/drop notes/c.txt|Why?|How?|/save ./copy|Who?|/save a|/undo", *options)
    Path("deep/er").mkdir(parents=True)
    monkeypatch.chdir("deep/er")
    after = talk("Who?", "-c")
    (resumed,), wanted = after.answers, before.answers[-1]
    for field in ("answer", "prompt_tokens", "new_tokens", "read"):
        assert resumed[field] == wanted[field]
    assert resumed["cached_tokens"] > 0.7 * resumed["prompt_tokens"]
    assert (after.warnings, after.code) == ([], 0)


def test_changed_and_missing_documents_are_named(talk, chats):
    Path("notes").mkdir()
    for name in ("a.txt", "b.txt", "c.txt", "notes/d.txt"):
        Path(name).write_text("Text.")
    talk("Why?|/save a", "a.txt", "b.txt", "c.txt", "notes")
    Path("a.txt").write_text("Other text.")
    Path("b.txt").rename("notes/e.txt")
    Path("c.txt").write_text("")
    result = talk("How?", "-r", "a", "--max-new-tokens", 2)
    assert [line.replace(f"{Path.cwd()}/", "") for line in result.warnings] == [
        "warning: going on without a document: b.txt: no such file",
        "warning: going on without a document: c.txt is empty",
        "warning: changed since the chat was saved: a.txt",
        "warning: gone since the chat was saved: b.txt, c.txt",
        "warning: new since the chat was saved: notes/e.txt",
    ]
    assert (questions(chats), result.answers[0]["new_tokens"]) == ({"a": ["Why?", "How?"]}, 2)
    Path("b.txt").write_text("Back again.")
    assert talk("Who?", "-r", "a").answers[0]["read"]["files"] == 4


def test_what_was_left_out_stays_out(talk, monkeypatch):
    Path("src/tests").mkdir(parents=True)
    Path("docs").mkdir()
    inside = "a.txt", "dropped.txt", "tests/b.txt", "tests/kept.txt"
    for name in (*(f"src/{x}" for x in inside), "docs/c.txt", "docs/d.txt"):
        Path(name).write_text("Text.")
    patterns = "src/tests/*", "!./src/tests/kept.txt", "docs/d.txt"
    options = "src", "docs/c.txt", "docs/d.txt", *(f"--exclude={x}" for x in patterns)
    talk("/drop src/dropped.txt|/save a", *options)
    Path("src").rename("away")
    talk("Why?", "-c")
    Path("away").rename("src")
    monkeypatch.chdir("docs")
    result = talk("/docs", "-c")
    names = [line.split()[0] for line in result.err if line.endswith("characters")]
    assert names == ["src/a.txt", "src/tests/kept.txt", "c.txt"]
    assert not [line for line in result.warnings if "pattern" in line]


def test_a_folder_that_a_wildcard_named_stays_out(talk, monkeypatch):
    make(Path("all"), {"a.txt": "Text.", "private/b.txt": "Text."})
    talk("/save a", "all/a.txt", "all/private", "--exclude=all/private/")
    monkeypatch.chdir("all")
    listed = [line for line in talk("/docs", "-c").err if line.endswith("characters")]
    assert [line.split()[0] for line in listed] == ["a.txt"]


def test_pages_typed_on_resuming_are_checked_with_the_new_files(talk):
    pdf = FPDF()
    pdf.set_font("helvetica")
    for text in ("One.", "Two.", "Three."):
        pdf.add_page()
        pdf.cell(text=text)
    pdf.output("b.pdf")
    Path("a.txt").write_text("Text.")
    talk("/save a", "a.txt")
    assert "needs a file with pages" in talk("", "-c", "--pages", 2).errors[0]
    result = talk("/docs", "-c", "b.pdf", "--pages", "b.pdf:2")
    assert (result.err[-1].endswith("  1 page"), result.warnings) == (True, [])


def test_a_path_gets_only_a_copy(talk, chats):
    talk("Why?|/save copy.json|/undo|How?")
    assert (questions(Path()), questions(chats)) == ({"copy": ["Why?"]}, {})


def test_only_a_chat_that_is_saved_whole_is_said_to_be(talk):
    result = talk("Why?|/save a|/clear|Why?|/save b|How?|/save copy.json|/clear", "--no-save")
    assert [line for line in result.err if line.startswith("Started")] == [
        "Started over. The earlier chat stays saved as a.",
        "Started over.",
    ]


def test_a_terminal_saves_each_chat_in_a_private_file(talk, at_a_terminal, chats, run, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(chats.parent))
    named = "Who?|/save a|/save b|What?|/save out.json|/undo"
    talk(f"Why is it so?|/clear|Why is it so?|How?|/new|{named}")
    talk("/load why-is-it-so|Where?|/load why-is-it-so-2|/delete why-is-it-so-2|When?")
    assert run("cache", "clear").code == 0
    assert questions(chats) == {
        "why-is-it-so": ["Why is it so?", "Where?"],
        "a": ["Who?"],
        "b": ["Who?"],
    }
    assert questions(Path()) == {"out": ["Who?", "What?"]}
    modes = [stat.S_IMODE(x.stat().st_mode) for x in (chats, chats / "a.json", Path("out.json"))]
    assert modes == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("option", ["--no-cache", "--no-save"])
def test_nothing_is_saved_unasked(talk, at_a_terminal, chats, option, store):
    talk("Why?|/save copy.json", option)
    assert os.listdir() == ["copy.json"]  # noqa: PTH208
    assert (chats.parent.exists(), store.exists() and option == "--no-cache") == (False, False)
    talk("Why?|/save a|How?", option)
    talk("Who?", "-c", option)
    assert questions(chats) == {"a": ["Why?"]}


def test_a_pipe_saves_nothing_unasked_and_nothing_is_overwritten(talk, chats):
    Path("data.json").write_text('{"mine": 1}')
    result = talk("Why?|/save a|/clear|How?|/save a|/save data.json|/save ./|/delete data.json")
    causes = ["a holds another conversation", *["is not a saved chat"] * 3]
    assert [cause in line for cause, line in zip(causes, result.errors, strict=True)] == [True] * 4
    assert (questions(chats), Path("data.json").read_text()) == ({"a": ["Why?"]}, '{"mine": 1}')


def test_several_terminals_on_one_chat_lose_nothing(chats):
    path = Saver().update(chat_about("Why?"))
    savers = [Saver() for _ in range(4)]
    for saver in savers:
        saver.open(path)
    later = [chat_about("Why?", str(number)) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Saver.update, savers, later))
    saved = questions(chats)
    assert sorted(saved) == ["why", "why-2", "why-3", "why-4"]
    assert sorted(saved.values()) == [["Why?", number] for number in "0123"]


def test_a_full_disk_costs_neither_the_file_nor_the_chat(talk, chats, monkeypatch):
    talk("Why?|/save a")

    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    result = talk("How?|Who?", "-c")
    assert (len(result.answers), result.code) == (2, 1)
    assert "the chat is not saved" in result.warnings[0]
    assert {path.name for path in chats.iterdir()} - {".foveal-chats.lock"} == {"a.json"}
    assert questions(chats) == {"a": ["Why?"]}


def test_a_path_that_is_not_utf8_is_kept(chats):
    chat = replace(chat_about("Why?"), sources=("/caf\udce9.txt",))
    assert folder.load(Saver().update(chat)) == chat


def test_the_first_format_opens(talk, small_folder):
    Path("pump.txt").write_text("The pump's code is 7391.\n")
    Path("old.json").write_text(FIXTURE.read_text().replace("/home/ada", str(Path.cwd())))
    result = talk("/save new.json", "-r", "old.json", "-m", small_folder)
    assert (result.code, result.warnings) == (0, [])
    old, new = (json.loads(Path(name).read_text()) for name in ("old.json", "new.json"))
    assert (new["temperature"], new["settings"]["system"]) == (0.5, "Be brief.")
    turns = [chat["conversation"]["turns"] for chat in (old, new)]
    for was, kept in zip(*turns, strict=True):
        assert was.items() <= kept.items()
    assert turns[1][0]["passages"][0]["document"] == "pump.txt"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "format version 2, .* upgrade Foveal"),
        ('"version": 1', '"version": "1"', "no valid format version"),
        ("foveal-chat", "foveal-results", "is not a saved chat"),
        ('"text"', '"txet"', "damaged at conversation.turns.0.text"),
        ('"rot8"', '"int3"', "damaged at settings.weights"),
        ('"sources": [', '"sources": [1, ', "damaged at sources.0"),
        ("/home/ada", "\\u0000", "null character"),
        ("\n}", "", "damaged, or not a saved chat: .* line"),
        ("{", "[" * 100_000, "damaged, or not a saved chat"),
    ],
    ids=range(9),
)
def test_a_damaged_or_newer_file_is_explained(tmp_path, old, new, cause):
    path = tmp_path / "a.json"
    path.write_text(FIXTURE.read_text().replace(old, new, 1))
    with pytest.raises(FovealError, match=cause):
        folder.load(path)


def test_listing_showing_and_deleting(run, chats):
    assert "there is no chat to continue" in run("chat", "-c").err[0]
    for age, question in enumerate(["Why\x1b?", "Pumps?"]):
        os.utime(Saver().update(chat_about(question, "And\nthen?")), (100 - age, 100 - age))
    (chats / "cut.json").write_text("{")
    cut, why, pumps = json.loads(run("chats", "list", "--json").out)["chats"]
    assert "damaged" in cut["error"]
    assert (why["name"], pumps["turns"], pumps["question"]) == ("why", 2, "Pumps?")
    assert "2 turns  Why\N{REPLACEMENT CHARACTER}?" in run("chats").out
    assert run("chats", "show", "pumps").out == "> Pumps?\n\nYes.\n\n> And\n> then?\n\nYes.\n\n"
    assert "did you mean pumps?" in run("chats", "rm", "why", "pump").err[0]
    assert run("chats", "rm", "cut", "pumps").code == 0
    assert list(questions(chats)) == ["why"]
