"""A chat's commands, piped in."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document as Typed

import foveal
from foveal.cli.chat.commands import BY_NAME
from foveal.cli.chat.completion import ChatCompleter
from foveal.cli.chat.messages import grouped, unquoted
from foveal.cli.chat.settings import SETTINGS
from foveal.loading import names

from helpers.scripted import scripted
from helpers.text import prose

MANUAL = Path(__file__).parents[2] / "docs" / "chat.md"


def prompt_tokens(model, documents, turns, **settings):
    """The length of the prompt that a new session makes for "Why?" after these answers."""
    session = foveal.Session(model, documents, **settings)
    session.restore({"turns": [{"question": "Why?", "text": x["answer"]} for x in turns]})
    return session.ask("Why?", max_new_tokens=1).prompt_tokens


def test_documents_are_added_and_dropped_and_the_turns_stay(talk, small_folder):
    for name in ("a.txt", "my notes.md", "c.rst", "d.rst"):
        Path(name).write_text(f"The text of {name}.")
    lines = (
        "Why?|/add my notes.md|/add *.rst|/add a.txt nowhere|/drop a.txt c.rst|/drop x|/docs|Why?"
    )
    result = talk(lines, "a.txt")
    first, second = result.answers
    assert second["prompt_tokens"] == prompt_tokens(small_folder, ["my notes.md", "d.rst"], [first])
    assert {"Added c.rst, d.rst.", "Dropped a.txt, c.rst."} <= set(result.err)
    assert [line for line in result.err if "characters" in line] == [
        "my notes.md  24 characters",
        "d.rst        18 characters",
    ]
    assert result.errors == ["error: nowhere: no such file", "error: there is no document named x"]


def test_exclusion_changes_what_a_folder_gives(talk):
    Path("notes").mkdir()
    for name in ("a.txt", "b.log", "c d.txt"):
        Path("notes", name).write_text("Text.")
    lines = "/set exclude *.log 'c d*'|Why?|/set pages 3|Why?|/set exclude default|Why?"
    result = talk(lines, "notes")
    assert [answer["read"]["files"] for answer in result.answers] == [1, 1, 3]
    assert "exclude: '*.log' 'c d*'" in result.err
    assert "needs a file with pages" in result.errors[0]


def test_settings_change_the_next_answer(talk, small_folder):
    lines = (
        'Why?|/set parameter num_predict 5|/set system """Be|brief."""|/set threshold 0|/set quiet'
    )
    result = talk(
        f"{lines}|Why?|/show system|/set system default|/undo|/set weights int8|Why?|/show"
    )
    first, second, third = result.answers
    assert [x["new_tokens"] for x in result.answers] == [3, 5, 5]
    assert second["prompt_tokens"] == prompt_tokens(small_folder, [], [first], system="Be\nbrief.")
    assert third["prompt_tokens"] == prompt_tokens(small_folder, [], [first])
    assert (second["threshold"], third["threshold"], third["weights"]) == (0, 0, "int8")
    assert sum("prompt tokens" in line for line in result.err) == 1
    shown = dict(re.split("  +", line) for line in result.err if "  " in line)
    assert (shown["max-new-tokens"], shown["stats"], shown["turns"][:2]) == ("5", "off", "2,")
    assert result.code == 0


def test_the_model_changes_only_if_the_new_one_loads(talk, tmp_path, chats, monkeypatch):
    other = scripted(tmp_path / "other", ["Because", "<end>"])
    monkeypatch.setattr(names, "RECOMMENDED", [names.Recommended("short", "other", 1)])
    shutil.copytree(other, "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    result = talk("Why?|/model hollow|/retry 0|/model short|Why?|/save a")
    first, again, last = result.answers
    assert (again["answer"], again["model"], len(result.errors)) == (
        first["answer"],
        first["model"],
        1,
    )
    assert (last["answer"], last["model"]) == ("Because", "other")
    saved = json.loads((chats / "a.json").read_text())
    assert (saved["model"], len(saved["conversation"]["turns"])) == (str(other), 2)


def test_a_mistake_gets_one_line_and_changes_nothing(talk):
    mistakes = {
        "/hlep": "did you mean /help?",
        "/undo 2": "/undo takes nothing after it",
        "/add": "/add takes PATH...",
        "/add 'open": "no closing quotation",
        "/parts Why?": "there are no documents",
        "/set temprature 1": "did you mean temperature?",
        "/set temperature nan": "temperature takes a number from 0 up",
        "/set length 0": "max-new-tokens takes a whole number from 1 up",
        "/set read all": "read takes one of auto, whole, passages, parts, not 'all'",
        "/set quiet on": "/set quiet takes nothing after it; /set stats does",
        "/set threshold 2": "from 0 to 1",
        "/set template-kwargs [1]": "takes an object",
        "/set draft nowhere": "nowhere",
        "/save ../a\0": "is not a path",
        "/save no/where": "a folder that exists",
        "/add a\0": "is not a path",
        "/save a:b": "cannot name a chat",
        "/load llama3": "/model changes the model",
    }
    result = talk("|".join(["Why?", *mistakes, "/retry 0", "/bye", "Why?"]))
    assert len(result.errors) == len(mistakes)
    for line, cause in zip(result.errors, mistakes.values(), strict=True):
        assert cause in line
    first, again = ((x["answer"], x["prompt_tokens"]) for x in result.answers)
    assert (again, result.code) == (first, 1)


def test_it_says_what_it_read_and_what_it_dropped(talk, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_EMBEDDER", "none")
    Path("a.txt").write_text(prose(6000))
    model = scripted(tmp_path / "m", ["Because", "<end>"], max_position_embeddings=600)
    long = "why " * 100
    result = talk(f"Why?|/parts|/drop a.txt|{'|'.join([long] * 6)}", "a.txt", "-m", model)
    some, all_of_it, *rest = result.answers
    assert (some["read"]["mode"], all_of_it["read"]["mode"]) == ("passages", "parts")
    read = [line for line in result.err if line.startswith("Read ")]
    assert ["/parts" in line for line in read] == [True, False]
    assert (len(rest), rest[0]["read"], rest[0]["dropped"], result.code) == (6, None, None, 0)
    told = sum("no longer sees the oldest" in line for line in result.err)
    assert told == sum(bool(x["dropped"]) for x in rest) > 0


def test_help_and_the_manual_have_every_command_and_setting(talk):
    result = talk("/?|/set")
    shown, manual = "\n".join(result.err), MANUAL.read_text()
    assert set(re.findall(r"`(/(?:[a-z]+|\?))[ `]", manual)) == set(BY_NAME)
    assert set(re.findall(r"(?m)(?:^|[ (])(/(?:[a-z]+|\?))", shown)) == set(BY_NAME)
    for setting in SETTINGS:
        assert f"`{setting.name}`" in manual
        assert f"\n{setting.name} " in shown


@pytest.mark.parametrize(
    ("lines", "messages"),
    [
        ('"""a||  b"""|c', ["a\n\n  b", "c"]),
        ('"""|/exit|"""', ["//exit"]),
        ('"""a"""|"""b""" means?|c', ["a", '"""b""" means?', "c"]),
        ('"""a\r|b', ["a\nb"]),
        ('/system """a|b"""', ["/system a\nb"]),
        ("!multi|a|b|!end|c", ["a\nb", "c"]),
        ("!multi x|a|!end|!end x", ["a\n!end"]),
    ],
)
def test_messages_of_several_lines(lines, messages):
    assert [unquoted(message) for message in grouped(lines.split("|"))] == messages


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("/re", ["/retry"]),
        ("/set read p", ["/set read passages", "/set read parts"]),
        ("/add x m", ["/add x 'my files/'"]),
        ("/add 'my files/'", ["/add 'my files/a.txt'"]),
        ("/drop s", ["/drop src/a.py"]),
        ("/load p", ["/load pumps"]),
        ("Is /re", []),
    ],
)
def test_completion(typed, completed, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (Path("my files/a.txt"), chats / "pumps.json"):
        path.parent.mkdir(parents=True)
        path.touch()
    session = SimpleNamespace(documents=[foveal.Document("src/a.py", "pass")])
    completer = ChatCompleter(SimpleNamespace(session=session, chat=SimpleNamespace(missing=[])))
    found = completer.get_completions(Typed(typed), CompleteEvent())
    assert [typed[: len(typed) + x.start_position] + x.text for x in found] == completed


@pytest.mark.parametrize("typed", ["/add a", "/drop a"])
def test_completion_shows_no_control_code_of_a_name(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name := "a\x9b2J").touch()
    session = SimpleNamespace(documents=[foveal.Document(name, "pass")])
    completer = ChatCompleter(SimpleNamespace(session=session, chat=SimpleNamespace(missing=[])))
    (found,) = completer.get_completions(Typed(typed), CompleteEvent())
    assert (found.text, found.display_text) == (name, "a\N{REPLACEMENT CHARACTER}2J")
