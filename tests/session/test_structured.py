"""Schemas and reasoning in a session, and so through the whole engine."""

import json
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import foveal
from foveal.engine.lookup import Lookup
from foveal.engine.request import Request, Usage
from foveal.engine.sampling import SamplingParams
from foveal.errors import FovealError
from foveal.text.messages import Chat, Message, Reasoning

from helpers.calls import QUESTION, SCRIPTS, TOOLS
from helpers.chats import Said, direct, save_family
from helpers.engines import before_forward, watch_tokens


class Person(BaseModel, extra="forbid"):
    first_and_last_name: str = Field(max_length=8)
    born: date
    grades: list[Literal["excellent", "sufficient"]] = Field(min_length=6, max_length=6)


@pytest.fixture(scope="module")
def thinker(save_tiny):
    return save_family(save_tiny, "qwen3")


def test_a_random_model_fills_a_pydantic_model_in_fewer_passes_than_tokens(thinker):
    session, passes = foveal.Session(thinker, draft=None), []
    before_forward(session.model.engine.model, lambda spans: passes.append(spans[0].num_logits))
    answer = session.ask("Who?", schema=Person, temperature=1)
    assert isinstance(answer.parsed, Person)
    assert sum(passes) < answer.new_tokens / 2
    assert isinstance(session.retry().parsed, Person)
    later = session.ask("And?", schema=Person.model_json_schema())
    assert later.parsed == json.loads(later.text)
    assert later.cached_tokens >= answer.prompt_tokens - 10
    assert session.ask("And?", schema=Person, max_new_tokens=3).parsed is None
    assert session.ask("And?", max_new_tokens=3).parsed is None


def test_a_decimal_is_one_that_pydantic_can_read(thinker):
    class Bill(BaseModel):
        total: Decimal

    session = foveal.Session(thinker, cache=False)
    direct(session.model.engine, lambda request: '{"total": "$1,200"}')
    assert isinstance(session.ask("How much?", schema=Bill).parsed.total, Decimal)


class Follower:
    """Drafts the answer that is given, with a mistake now and then. It reads states."""

    layers, lead = (0,), 2

    def __init__(self, prompt, expected):
        self.expected, self.told = [*prompt[-self.lead :], *expected], []

    def add(self, token, state):
        assert state.shape[0] == 1
        self.told.append(token)

    def guesses(self):
        for at in range(len(self.told), len(self.expected)):
            yield self.expected[at] + (at % 5 == 0), 1.0


@pytest.mark.parametrize(("family", "temperature"), [("llama", 0), ("qwen3_5_text", 1)])
def test_drafts_and_seeds_hold_under_a_schema_and_a_budget(save_tiny, family, temperature):
    session = foveal.Session(save_family(save_tiny, "qwen3.5", family=family), cache=False)
    chat = Chat(QUESTION, schema=Person.model_json_schema(), reasoning=Reasoning(budget=9))
    prompt = session.model.opened.chat_prompt(chat)

    def run(proposer=None, seed=3):
        sampling, usage = SamplingParams(temperature, seed=seed, repetition_penalty=1.2), Usage()
        request = Request(
            [prompt.ids], sampling, proposer=proposer, reply_format=prompt.reply_format
        )
        return Said(list(session.model.engine.stream(request, usage))), usage

    plain, usage = run()
    Person.model_validate_json(plain.text)
    assert 9 < usage.reasoning_tokens < 16 < usage.completion_tokens == len(plain.tokens)
    assert (run(seed=4)[0].tokens == plain.tokens) == (temperature == 0)
    assert run(Lookup)[0].tokens == plain.tokens
    follower = Follower(prompt.ids, plain.tokens)
    drafted, usage = run(lambda _: follower)
    assert drafted.tokens == plain.tokens
    assert 5 < usage.accepted_tokens < usage.drafted_tokens
    assert follower.told == follower.expected[: len(follower.told)]  # The forced tokens too.


def test_an_agents_loop_reads_no_token_twice(thinker):
    session, messages = foveal.Session(thinker, cache=False), list(QUESTION)
    engine = session.model.engine
    seen = watch_tokens(engine.model)
    direct(engine, lambda request: "".join(SCRIPTS["qwen3"]))
    for turn in range(5):
        chat = Chat(messages, TOOLS, parallel_calls=turn % 2 == 0, reasoning=Reasoning(False))
        prompt = session.model.opened.chat_prompt(chat)
        request = Request(
            [prompt.ids], SamplingParams(0), client="a", reply_format=prompt.reply_format
        )
        said = Said(list(engine.stream(request)))
        assert said.reason == "tool_calls"
        messages += [said.message, *(Message("tool", "Rain.") for _ in said.calls)]
    assert seen == [*prompt.ids, *said.tokens[:-1]]


def test_a_sessions_reasoning_is_apart_and_stays_out_of_later_prompts(thinker):
    session, heard, prompts = foveal.Session(thinker, reasoning=True), [], []

    def script(request):
        prompts.append(session.model.opened.tokenizer.decode(request.prompts[0]))
        return "<think>\nHm, so.\n</think>\n\nYes."

    direct(session.model.engine, script)
    answer = session.ask("Why?", on_reasoning=heard.append)
    assert (answer.reasoning, "".join(heard), answer.text) == ("Hm, so.", "Hm, so.", "Yes.")
    assert 0 < answer.reasoning_tokens < answer.new_tokens
    assert "".join(session.stream("How?", schema={"enum": [7], "title": "Way"})) == "7"
    assert "Yes." in prompts[1]
    assert "Hm" not in prompts[1]
    assert '"title": "Way"' in prompts[1]


@pytest.mark.parametrize(
    ("cause", "options", "schema"),
    [
        ("effort", {"reasoning": "on"}, None),
        ("budget", {"reasoning_budget": 1.5}, None),
        ("JSON object", {"template_kwargs": "{}"}, None),
        ("dict or a pydantic", {}, "schema.json"),
        ("uniqueItems", {}, {"uniqueItems": True}),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(thinker, monkeypatch, cause, options, schema):
    monkeypatch.delattr(foveal.SharedModel, "engine")
    with pytest.raises(FovealError, match=cause):
        foveal.Session(thinker, **options).ask("Why?", schema=schema)
