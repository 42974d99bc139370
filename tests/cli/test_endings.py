"""Where an answer ends with no limit given, and how a cut is reported."""

import io
import json
import sys
from pathlib import Path

import pytest

import foveal
from foveal.engine import engine
from foveal.errors import FovealError

from helpers.scripted import scripted, words

LONG = words(530)
LOOP = ["round", "and", "about", "round"]


@pytest.fixture(params=["ask", "chat", "inspect"])
def answer(request, run, monkeypatch):
    """Gives a command's words, its finish reason and its warnings."""

    def answer(model):
        Path("a.txt").write_text("Text.")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?\n")))
        question = [] if request.param == "chat" else ["-q", "Why?"]
        result = run(request.param, "a.txt", *question, "--model", model, "--json", "--threads", 1)
        fields = json.loads(result.out)
        fields = fields["answer"] if request.param == "inspect" else fields
        text = fields["text" if request.param == "inspect" else "answer"]
        warnings = " ".join(line for line in result.err if line.startswith("warning"))
        return text.split(), fields["finish_reason"], warnings

    return answer


def test_a_long_answer_is_whole(answer, tmp_path):
    assert answer(scripted(tmp_path / "m", [*LONG, "<end>"])) == (LONG, "stop", "")


def test_a_loop_is_ended_and_named(answer, tmp_path):
    text, reason, warnings = answer(scripted(tmp_path / "m", LOOP))
    assert (text[:4], reason) == (LOOP, "repetition")
    assert 1024 <= len(text) < 1100
    assert "unfinished, as it kept repeating itself" in warnings


def test_a_full_window_is_named(answer, tmp_path):
    text, reason, warnings = answer(scripted(tmp_path / "m", LONG, max_position_embeddings=50))
    assert (text, reason) == (LONG[:34], "length")  # The prompt has 17 tokens.
    assert "window or --memory is full" in warnings


def test_inspect_shows_that_a_given_limit_cut_the_answer(run, tmp_path):
    Path("a.txt").write_text("Text.")
    options = "--model", scripted(tmp_path / "m", LOOP), "--max-new-tokens", 2, "-o", "page.html"
    assert "round and (unfinished)" in run("inspect", "a.txt", "-q", "Why?", *options).out
    assert "The answer is unfinished" in Path("page.html").read_text()


def test_a_session_has_no_limit_of_its_own(tmp_path):
    session = foveal.Session(scripted(tmp_path, [*LONG, "<end>"]), cache=False)
    assert "".join(session.stream("Why?")).split() == LONG
    assert session.retry(temperature=0).text.split() == LONG


def test_a_given_limit_is_the_only_one(tmp_path):
    session = foveal.Session(scripted(tmp_path, LOOP), cache=False)
    answer = session.ask("Why?", max_new_tokens=1150)
    assert (answer.new_tokens, answer.finish_reason) == (1150, "length")


def test_an_end_token_is_not_forced_on_an_answer_that_is_cut(tmp_path):
    scripted(tmp_path, LONG, generation={"eos_token_id": 0, "forced_eos_token_id": 0})
    answer = foveal.Session(tmp_path, cache=False).ask("Why?", max_new_tokens=3)
    assert (answer.text.split(), answer.finish_reason) == (LONG[:3], "length")


def test_a_model_without_a_window_still_ends(tmp_path, monkeypatch):
    session = foveal.Session(scripted(tmp_path, [*words(30), "<end>"]), cache=False)
    session.model.opened.context_length = None
    assert session.ask("Why?").finish_reason == "stop"
    monkeypatch.setattr(engine, "_ANSWER_TOKENS_WITHOUT_WINDOW", 10)
    assert (session.ask("Why?").finish_reason, session.turns[-1].new_tokens) == ("length", 10)
    assert session.ask("Why?", max_new_tokens=20).new_tokens == 20


@pytest.mark.filterwarnings("ignore:.*budget")
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_an_answer_may_use_all_that_a_budget_holds(tmp_path, draft):
    scripted(tmp_path, LOOP)
    session = foveal.Session(tmp_path, cache=False, memory="0.09MB", draft=draft)
    answer = session.ask("Why?")
    assert answer.finish_reason == "length"
    assert answer.text.split()[:4] == LOOP
    session.reset()
    with pytest.raises(FovealError, match="tokens needs at least"):
        session.stream("Why?", max_new_tokens=answer.new_tokens + 1)
