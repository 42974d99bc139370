import io
import json
import os
import sys
from pathlib import Path

import pexpect
import pytest

from foveal import Session

from helpers.text import prose

pytestmark = pytest.mark.pretrained


def test_commands_from_a_pipe(run, folder, monkeypatch):
    Path("a.txt").write_text(prose(2500))
    lines = "Why?|How?||/retry 0|/retry|/undo|/oops|/retry hot|/etc/hosts?|/reset|Why?|/exit|No."
    stdin = io.TextIOWrapper(io.BytesIO(lines.replace("|", "\n").encode()))
    monkeypatch.setattr(sys, "stdin", stdin)
    result = run("chat", "a.txt", "--model", folder, "--max-new-tokens", 4, "--json")
    why, how, same, other, path, again = map(json.loads, result.out.splitlines())
    assert how["answer"] == same["answer"] != other["answer"]
    assert why["answer"] == again["answer"]
    new = [turn["prompt_tokens"] - turn["cached_tokens"] for turn in (why, how, same, path, again)]
    assert max(new) < 25
    assert "Took back: How?" in result.err
    assert [line[:13] for line in result.err if "error" in line] == [
        "error: /oops ",
        "error: /retry",
    ]
    assert result.code == 1


def test_a_terminal_has_editing_history_and_ctrl_c(save_tiny, tokenizer, store, chats):
    # A tiny model writes thousands of tokens a second, and Ctrl-C must come before its last.
    command = ["chat", "--model", str(save_tiny(tokenizer=tokenizer))]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    foveal = str(Path(sys.executable).parent / "foveal")
    store.mkdir()
    Session(command[-1]).read()  # So that the child starts warm.
    (store / "chat-history").write_text("\n# before\n+An old question\n")
    with pexpect.spawn(foveal, command, env=environment, timeout=120) as chat:

        def type_in(keys):
            chat.expect_exact("\x1b[?2004h")  # The prompt turns on bracketed paste.
            chat.expect_exact(">")
            chat.send(keys)

        type_in("dropped\x03")
        type_in("\x1b[A")  # Up.
        chat.expect_exact("An old question")
        chat.send("\x01Not \r")  # To the line's start.
        chat.expect_exact("\x1b[?2004l")
        chat.expect(r"([a-z]{3}[^\r]{0,20}? ){6}")  # More words in a line than any bar has.
        chat.sendintr()
        chat.expect_exact("(interrupted)")
        type_in("/undo\r")
        chat.expect_exact("Took back: Not An old question")
        type_in("/hel\t")
        chat.expect_exact("p")
        chat.send("\r")
        chat.expect_exact("leave, as Ctrl-D does")
        type_in("/set length 2\r")
        type_in('"""Two\rlines"""\r')
        chat.expect_exact("(stopped at the limit)")
        type_in("\x04")
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
    (turn,) = json.loads((chats / "not-an-old-question.json").read_text())["conversation"]["turns"]
    assert turn["question"] == "Two\nlines"
    assert "+Not An old question" in (store / "chat-history").read_text()


def test_a_budget_must_hold_the_first_turn_before_anything_is_read(run, small_folder):
    result = run("chat", "--model", small_folder, "--memory", "0.15MB", "--max-new-tokens", 900)
    assert result.code == 1
    assert "tokens needs at least 1MB" in result.err[-1]
