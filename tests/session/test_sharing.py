"""Several sessions on one loaded model."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import foveal
from foveal.errors import FovealError
from foveal.models.native import NativeModel
from foveal.session.prompt import SYSTEM_WITHOUT_DOCUMENTS

from helpers.engines import before_forward
from helpers.sessions import ask, filed, read_again

DOCUMENTS = [filed(f"{number}.txt", number, 600) for number in range(4)]


def talk(model, document):
    session = foveal.Session(model, document)
    return [ask(session, question, max_new_tokens=12).text for question in ("Why?", "How?")]


@pytest.fixture(scope="module")
def alone(narrow):
    answers = [talk(narrow, document) for document in DOCUMENTS]
    assert len({tuple(texts) for texts in answers}) == len(DOCUMENTS)
    return answers


def test_interleaved_streams_share_passes_and_change_no_answer(narrow, alone, monkeypatch):
    sessions, widths = [foveal.Session(narrow, document) for document in DOCUMENTS[:2]], []
    monkeypatch.setattr(narrow.engine.model, "forward", narrow.engine.model.forward)
    before_forward(narrow.engine.model, lambda spans: widths.append(len(spans)))
    streams = [session.stream("Why?", max_new_tokens=12) for session in sessions]
    pieces = zip(*zip_longest(*streams, fillvalue=""), strict=True)
    assert ["".join(own) for own in pieces] == [alone[0][0], alone[1][0]]
    assert max(widths) == 2


def test_sessions_on_threads(narrow, alone):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: talk(narrow, x), DOCUMENTS * 2)) == alone * 2


def test_each_live_session_keeps_its_cache_and_an_ended_one_does_not(narrow):
    sessions = [foveal.Session(narrow, document) for document in DOCUMENTS]
    firsts = [ask(session, "Why?") for session in sessions]
    seconds = [ask(session, "How?") for session in sessions]
    assert all(b.cached_tokens >= a.prompt_tokens for a, b in zip(firsts, seconds, strict=True))
    assert read_again(ask(foveal.Session(sessions[0].model, DOCUMENTS[0]), "Who?")) < 15
    sessions.clear()
    ask(foveal.Session(narrow), "Why?")
    assert len(narrow.engine.pool._reserved) == 1


def test_a_failing_listener_or_a_closed_stream_leaves_the_others_alone(narrow, alone):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = foveal.Session(narrow, DOCUMENTS[0]).stream("Why?", max_new_tokens=12)
    begun = next(stream)
    with pytest.raises(KeyboardInterrupt):
        ask(foveal.Session(narrow, DOCUMENTS[1], on_progress=interrupt), "Why?")
    next(foveal.Session(narrow, DOCUMENTS[2]).stream("Why?"))
    assert begun + "".join(stream) == alone[0][0]
    narrow.engine.step()  # A closed stream's request leaves at the next step.
    assert narrow.engine.scheduler.requests == []


def test_ctrl_c_inside_a_shared_pass_ends_the_other_answer_with_an_error(
    narrow, alone, monkeypatch
):
    def interrupt(spans):
        raise KeyboardInterrupt

    session = foveal.Session(narrow, DOCUMENTS[0])
    stream = session.stream("Why?", max_new_tokens=12)
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(narrow.engine.model, "forward", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ask(foveal.Session(narrow, DOCUMENTS[1]), "Why?")
    with pytest.raises(FovealError, match="another answer of the same model was interrupted"):
        list(stream)
    assert session.turns[0].finish_reason == "interrupted"
    assert talk(narrow, DOCUMENTS[0]) == alone[0]


def test_what_load_returns_runs_natively_and_shares_the_store(narrow_folder):
    by_name = ask(foveal.Session(narrow_folder, DOCUMENTS[0]), "Why?")
    model = foveal.load(narrow_folder)
    first, second = foveal.Session(model, DOCUMENTS[0]), foveal.Session(model)
    answer = ask(first, "Why?")
    assert (answer.text, read_again(answer)) == (by_name.text, 1)
    assert first.model is second.model
    assert isinstance(first.model.engine.model, NativeModel)
    foveal.enable(model, threshold=0)
    assert (ask(first, "How?").cached_tokens, first.model.engine.model.traits.threshold) == (0, 0)
    with pytest.raises(FovealError, match="its threshold"):
        first.change(threshold=0.01)


def test_any_causal_lm_follows_generate_through_edits_and_hooks(narrow_folder, store):
    model = AutoModelForCausalLM.from_pretrained(narrow_folder)
    tokenizer, reference = AutoTokenizer.from_pretrained(narrow_folder), copy.deepcopy(model)
    session = foveal.Session(model, tokenizer=tokenizer, threshold=0)
    turns = [("system", SYSTEM_WITHOUT_DOCUMENTS), ("user", "Why?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def agreed():
        session.reset()
        new = reference.generate(**ids, max_new_tokens=4, pad_token_id=0)[0, -4:]
        assert ask(session, "Why?", max_new_tokens=4).text == tokenizer.decode(new)
        return session.turns[-1].text

    texts = [agreed()]
    for each in (model, reference):
        each.model.layers[0].self_attn.v_proj.weight.neg_()
    texts.append(agreed())
    stored = set(store.iterdir())
    for each in (model, reference):
        each.model.layers[0].mlp.register_forward_hook(lambda *call: torch.flip(call[2], [-1]) * 9)
    assert len({*texts, agreed()}) == 3
    assert set(store.iterdir()) == stored


def test_mistakes_name_their_cause(narrow, narrow_folder):
    model = AutoModelForCausalLM.from_pretrained(narrow_folder)
    nameless = copy.deepcopy(model)
    nameless.name_or_path = ""
    for given, options, cause in [
        (narrow, {"threshold": 0.5}, "already loaded, so its threshold"),
        (narrow, {"weights": "int4"}, "already loaded, so its weights"),
        (narrow_folder, {"tokenizer": object()}, "brings its own"),
        (nameless, {}, "give this model's tokenizer"),
        (model.model, {}, "no head"),
        (copy.deepcopy(model).train(), {}, "training mode"),
        (copy.deepcopy(model).to("meta"), {}, "on the CPU"),
        (model, {"weights": "int4"}, "already loaded, so its weights"),
    ]:
        with pytest.raises(FovealError, match=cause):
            foveal.Session(given, **options)
    assert not foveal.status(model).enabled
    with pytest.raises(TypeError, match="not int"):
        foveal.Session(5)
