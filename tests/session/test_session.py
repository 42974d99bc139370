import json
import shutil
from datetime import datetime

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import chat_template_utils

import foveal
from foveal.errors import FovealError
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.session.prompt import SYSTEM, build_prompt

from helpers.engines import watch_tokens
from helpers.models import SMOL
from helpers.text import prose

pytestmark = pytest.mark.pretrained

NOTES = foveal.Document("notes.txt", prose(2500))
EXACT = {"weights": "float32", "threshold": 0}


def test_a_real_conversation_reads_each_token_once(tmp_path):
    text = prose(4000)
    file = tmp_path / "notes.txt"
    file.write_text(
        f"{text[:200]}\n\nThe vault code is 7391.\n\n{text[200:2400]}\n\n"
        f"The ship is named Marigold.\n\n{text[2400:]}"
    )
    session = foveal.Session(SMOL, [file], draft=None)
    seen = watch_tokens(session.model.engine.model)
    first = session.ask("What is the vault code?", max_new_tokens=24)
    second = session.ask("What is the ship named?", max_new_tokens=24)
    assert "7391" in first.text
    assert "Marigold" in second.text
    assert first.cached_tokens == 0
    assert len(seen) == second.prompt_tokens + second.new_tokens - 1
    assert 0 < second.exact_fraction < 0.3

    later = foveal.Session(SMOL, [file], draft=None)
    seen = watch_tokens(later.model.engine.model)
    answer = later.ask("What is the ship named?", max_new_tokens=24)
    assert "Marigold" in answer.text
    assert answer.prompt_tokens - answer.cached_tokens < 12
    assert len(seen) == answer.prompt_tokens - answer.cached_tokens + answer.new_tokens - 1


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({}, 0),
        ({"repetition_penalty": 50.0}, 0),
        ({"repetition_penalty": 50.0, "top_k": 1}, 0.8),
        ({"repetition_penalty": 50.0, "no_repeat_ngram_size": 1}, 0),
        ({"no_repeat_ngram_size": 1, "top_k": 1}, 0.8),
    ],
)
def test_each_turn_is_what_generate_gives(folder, tokenizer, tmp_path, temperature, settings):
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    session = foveal.Session(folder, NOTES, **EXACT)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    session.read()
    turns = [{"role": "system", "content": SYSTEM}]
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    for number, question in enumerate(["Why?", "And then?"]):
        opening = "" if number else f"Document: notes.txt\n\n{NOTES.text.strip()}\n\nQuestion: "
        turns.append({"role": "user", "content": opening + question})
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
        ids = torch.tensor([inputs["input_ids"]])
        expected = tokenizer.decode(plain.generate(ids, max_new_tokens=6, **sampling)[0, -6:])
        pieces = list(session.stream(question, max_new_tokens=6, temperature=temperature))
        assert "".join(pieces) == session.turns[-1].text == expected
        assert session.turns[-1].prompt_tokens == ids.shape[1]
        turns.append({"role": "assistant", "content": expected})


def test_torchs_seed_repeats_a_sampled_answer(folder):
    session, texts = foveal.Session(folder), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        session.reset()
        texts.append(session.ask("Why?", max_new_tokens=6, temperature=1).text)
    assert texts[0] == texts[1] != texts[2]


def test_a_stop_token_ends_the_answer_and_is_not_shown(folder, tokenizer, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    ids = torch.tensor([build_prompt(wrap_tokenizer(tokenizer), [], "Why?")])
    new = AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=3)[0, -3:]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, int(new[2])]}))
    answer = foveal.Session(folder, **EXACT).ask("Why?")
    assert (answer.finish_reason, answer.new_tokens) == ("stop", 3)
    assert answer.text == tokenizer.decode(new[:2])


def test_undo_retry_and_reset_cost_only_the_tail(folder):
    session = foveal.Session(folder, NOTES, cache=False, **EXACT)
    first, second = (session.ask(q, max_new_tokens=4) for q in ("Why?", "How?"))
    seen = watch_tokens(session.model.engine.model)
    again = session.retry(max_new_tokens=4, temperature=0)
    assert (again.text, again.cached_tokens, len(seen)) == (
        second.text,
        second.prompt_tokens - 1,
        4,
    )
    assert session.turns == (first, again)
    assert session.undo() == again
    other = session.ask("When?", max_new_tokens=4)
    assert other.prompt_tokens - other.cached_tokens < 10
    session.reset()
    alone = session.ask("Why?", max_new_tokens=4)
    assert (alone.text, alone.cached_tokens) == (first.text, first.prompt_tokens - 1)


def test_an_interrupted_answer_stays_in_the_conversation(folder, tokenizer):
    session, pieces = foveal.Session(folder, NOTES, **EXACT), []

    def listen(text):
        pieces.append(text)
        if len(pieces) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.ask("Why?", on_text=listen)
    abandoned = session.stream("How?")
    said = next(abandoned)
    last = session.ask("When?", max_new_tokens=2)
    assert [turn.finish_reason for turn in session.turns] == ["interrupted"] * 2 + ["length"]
    history = [("Why?", "".join(pieces)), ("How?", said)]
    assert [(turn.question, turn.text) for turn in session.turns[:2]] == history
    assert last.prompt_tokens == len(
        build_prompt(wrap_tokenizer(tokenizer), [NOTES], "When?", None, history)
    )
    assert list(abandoned) == []
    next(session.stream("Who?"))
    assert session.turns[-1].question == "Who?"


def test_a_failed_turn_changes_nothing(folder):
    def progress(done, total):
        if stop:
            raise KeyboardInterrupt

    session, stop = foveal.Session(folder, NOTES, on_progress=progress), False
    turns = (session.ask("Why?", max_new_tokens=2),)
    for options, cause in [
        ({"question": " "}, "empty"),
        ({"question": "\udcff"}, "UTF-8"),
        ({"question": "1" * 1300}, "window is 1200"),
        ({"question": "a", "max_new_tokens": 0}, "max_new_tokens"),
        ({"question": "a", "temperature": float("nan")}, "temperature"),
    ]:
        with pytest.raises(FovealError, match=cause):
            session.stream(**options)
    stop = True
    with pytest.raises(KeyboardInterrupt):
        session.retry()
    assert session.turns == turns
    session.undo()
    with pytest.raises(FovealError, match="no turn to undo"):
        session.undo()


def test_where_the_store_is(folder, store, tmp_path):
    foveal.Session(folder, NOTES, cache=False).read()
    foveal.Session(folder, NOTES, cache=tmp_path).read()
    assert not store.exists()
    assert (
        foveal.Session(folder, NOTES, cache=tmp_path).ask("?", max_new_tokens=1).cached_tokens > 512
    )


@pytest.mark.parametrize("template", ["granite", "always dated"])
def test_the_store_hits_the_next_day(folder, tmp_path, monkeypatch, template):
    folder = shutil.copytree(folder, tmp_path / "model")
    dated = "{{ strftime_now('%d %B') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    if template == "granite":
        name = "ibm-granite/granite-3.1-1b-a400m-instruct"
        dated = AutoTokenizer.from_pretrained(name).chat_template
    (folder / "chat_template.jinja").write_text(dated)
    tokenizer, defaults, answers = AutoTokenizer.from_pretrained(folder), [], []
    for day in (1, 2):
        clock = type("Clock", (), {"now": lambda day=day: datetime(2030, 1, day)})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        defaults.append(tokenizer.apply_chat_template([{"role": "user", "content": "a"}]))
        answers.append(foveal.Session(folder, NOTES).ask("Why?", max_new_tokens=1))
    assert defaults[0] != defaults[1]
    assert answers[1].cached_tokens == answers[1].prompt_tokens - 1


def test_far_too_much_text_is_refused_from_its_start(folder):
    with pytest.raises(FovealError, match=r"about 4\d{6} tokens but the model's window is 1200"):
        foveal.Session(
            folder, foveal.Document("big", "word " * 4_000_000 + "end " * 10_000), read="whole"
        )
