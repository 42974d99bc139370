import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import foveal
from foveal.decode import train_drafter
from foveal.engine import engine as engine_module
from foveal.engine import smaller_model
from foveal.engine.drafts import Speculation
from foveal.engine.request import Usage
from foveal.errors import FovealError
from foveal.loading.engine import start_engine
from foveal.loading.opened import open_model

from helpers.engines import NUMBERS, SoloSequence, before_forward, new_tokens
from helpers.models import LONGROPE, SMOL, tiny, tokens
from helpers.text import prose

MEASURING = Speculation.clock  # Which `untimed_drafts` takes away.


@pytest.fixture
def start(save_tiny):
    """An engine for a tiny model, by default with nothing approximated."""

    def start(family="llama", changes=(), weights="float32", threshold=0, **options):
        opened = open_model(str(save_tiny(family, **dict(changes))), weights)
        engine = start_engine(opened, threshold, cache=False, **options)
        engine.tokenizer, engine.settings = NUMBERS, replace(engine.settings, stop_tokens=())
        return engine

    return start


def answer(engine, prompt, temperature=0.0, proposer=None, usage=None):
    new = new_tokens(
        engine, prompt, 40, temperature, usage, proposer=proposer and (lambda _: proposer)
    )
    (sequence,) = engine.pool._idle
    assert sequence.ids == prompt + new[:-1]
    return new


class HalfRight:
    """Drafts the answer that is given, with random mistakes. It reads states, as a drafter does."""

    layers, lead = (1, 0, 1), 3

    def __init__(self, expected):
        self.expected, self.done, self.rng = expected + [5] * 9, -self.lead, random.Random(0)

    def add(self, token, state):
        assert state.shape == (3, 96)
        self.done += 1

    def guesses(self):
        for token in self.expected[self.done :][: self.rng.randrange(7)]:
            yield token if self.rng.random() < 0.7 else self.rng.randrange(100), 1.0


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {}),
        ("granitemoe", {}, {"weights": "rot8", "threshold": 0.01}),
        ("llama", {}, {"weights": "rot8", "threshold": 0.01, "memory": 20_000_000}),
        ("phi3", LONGROPE | {"original_max_position_embeddings": 640}, {}),
    ],
)
def test_any_drafts_leave_the_answer_as_it_was(start, family, changes, options, temperature):
    engine, usage = start(family, changes, **options), Usage()
    engine.settings = replace(engine.settings, repetition_penalty=1.3)
    prompt = tokens(620)[0].tolist()  # The answer crosses the end of a block.
    expected = answer(engine, prompt, temperature)
    assert answer(engine, prompt, temperature, HalfRight(expected), usage) == expected
    assert 5 < usage.accepted_tokens < usage.drafted_tokens


def test_a_draft_after_forced_tokens_stays_short_of_longropes_length(save_tiny, free_drafts):
    changes = LONGROPE | {"original_max_position_embeddings": 300}
    model = foveal.SharedModel(save_tiny("phi3", **changes), cache=False)
    switch, passes = model.engine.model.traits.long_rope_from, []
    before_forward(model.engine.model, lambda spans: passes.append((len(spans[0].cache), spans[0])))
    items = {"enum": ["a quick brown fox jumps over", "the lazy dog sleeps all day long"]}
    schema = {"type": "array", "items": items, "minItems": 99}
    for words in range(0, 24, 8):
        plain, drafted = (
            foveal.Session(model, draft=draft).ask(
                "Why" + " a" * words, schema=schema, max_new_tokens=200
            )
            for draft in (None, "auto")
        )
        assert drafted.text == plain.text
    drafts = [(start, start + len(span.tokens)) for start, span in passes if span.is_tentative]
    assert {stop < switch for _, stop in drafts} == {True, False}
    assert [(start, stop) for start, stop in drafts if start < switch <= stop] == []


def test_int8_logits_are_the_same_bit_for_bit(start):
    sequence = SoloSequence(start(weights="rot8", threshold=0.01).model)
    list(sequence.prefill(tokens(635)[0].tolist()))
    draft = tokens(16)[0].tolist()
    together = sequence.step(*draft)
    sequence.truncate(635)
    assert torch.equal(torch.cat([sequence.step(token) for token in draft]), together)


@pytest.mark.pretrained
def test_later_turns_and_the_store_are_as_without_drafts(folder, free_drafts):
    drafter = train_drafter(foveal.load(folder), tokens(20), steps=1, words=8)
    talks = []
    for draft in (drafter, None):
        session = foveal.Session(folder, foveal.Document("a", prose(2000)), draft=draft)
        next(session.stream("Why?"))
        session.ask("And?", max_new_tokens=3)
        torch.manual_seed(0)
        session.retry(max_new_tokens=3)
        assert (session.turns[-1].drafted_tokens > 0) == (draft is not None)
        talks.append([turn.text for turn in session.turns])
    assert talks[0] == talks[1]


def test_documents_read_ahead_serve_a_drafter_whose_model_has_states(save_tiny):
    folder = save_tiny("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=32)
    drafter = train_drafter(foveal.load(folder), tokens(140), steps=1, words=8)
    session = foveal.Session(folder, foveal.Document("a", prose(500)), draft=drafter, cache=False)
    session.read()
    answer = session.ask("Why?", max_new_tokens=1)
    assert answer.prompt_tokens - answer.cached_tokens < 100 < answer.cached_tokens


def test_a_stop_token_inside_a_draft_ends_the_answer(start):
    engine, prompt = start(), tokens(20)[0].tolist()
    whole = answer(engine, prompt)
    for stop in whole[5:12]:
        engine.settings = replace(engine.settings, stop_tokens=(stop,))
        assert answer(engine, prompt, proposer=HalfRight(whole)) == whole[: whole.index(stop) + 1]


def test_verifying_shares_the_loads_of_a_scan(start):
    model, read = start(threshold=0.05).model, []
    sequence = SoloSequence(model)
    list(sequence.prefill(tokens(2000)[0].tolist()))
    for draft in ([], [3, 4, 5]):
        before = model.stats.bytes_read
        sequence.step(2, *draft)
        read.append(model.stats.bytes_read - before)
    assert read[0] < read[1] < 2 * read[0]


@pytest.mark.pretrained
def test_a_real_quote_takes_few_passes():
    text = "The harbour master counts seven red boats and nine blue ones each morning before dawn."
    question = 'Repeat the sentence that begins "The harbour master", word for word.'
    answers, passes = [], []
    for draft in (None, "lookup"):
        session = foveal.Session(SMOL, foveal.Document("a.txt", text), draft=draft, cache=False)
        calls = []
        before_forward(session.model.engine.model, calls.append)
        answers.append(session.ask(question, max_new_tokens=30))
        passes.append(len(calls))
    assert answers[0].text == answers[1].text
    assert "seven red boats" in answers[0].text
    assert passes[0] - passes[1] in (answers[1].accepted_tokens, answers[1].accepted_tokens - 1)
    assert passes[1] < 0.7 * passes[0]


@pytest.mark.pretrained
def test_a_cache_that_cannot_be_cropped_warns_and_goes_without(tmp_path, tokenizer):
    tiny("cohere2", sliding_window=16, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.warns(UserWarning) as seen:  # noqa: PT030
        result = foveal.Session(tmp_path, draft="lookup").ask("a a a a", max_new_tokens=9)
    assert any("no drafts" in str(warning.message) for warning in seen)
    assert (result.new_tokens, result.drafted_tokens) == (9, 0)


def test_another_kind_is_refused():
    with pytest.raises(FovealError, match="'eagle' is neither"):
        foveal.Session(SMOL, draft="eagle")


@pytest.fixture
def free_drafts(monkeypatch):
    """Every guess is then verified."""
    monkeypatch.setattr(engine_module, "usual_share", lambda is_mixture: 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_are_on_by_default_where_no_bit_can_change(save_tiny, free_drafts, temperature):
    answers, cases = [], [{}, {"draft": "none"}, {"draft": None}, {"family": "stablelm"}]
    for options in cases:
        family = options.pop("family", "llama")
        folder = save_tiny(family, initializer_range=0.002, tie_word_embeddings=True)
        session = foveal.Session(folder, foveal.Document("a", prose(2000)), **options)
        torch.manual_seed(0)
        answers.append(session.ask("Why?", max_new_tokens=30, temperature=temperature))
    assert [answer.drafted_tokens > 0 for answer in answers] == [True, False, False, False]
    assert (answers[0].text, answers[0].sources) == (answers[1].text, answers[1].sources)


@pytest.mark.parametrize(
    "changes",
    [{}, {"family": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 32}],
)
def test_a_model_that_drafts_for_itself_is_always_right(save_tiny, free_drafts, changes):
    folder = save_tiny(**changes)
    plain, drafted = (
        foveal.Session(folder, draft=draft).ask("Why?", max_new_tokens=49)
        for draft in (None, folder)
    )
    assert drafted.text == plain.text
    assert drafted.accepted_tokens >= 40


def test_another_model_drafts_past_its_own_room_and_changes_nothing(
    small_folder, save_tiny, free_drafts, monkeypatch
):
    monkeypatch.setattr(smaller_model, "_MOST_TOKENS", 265)
    document, smaller = foveal.Document("a", prose(2000)), save_tiny(num_hidden_layers=1)
    plain, drafted = (
        foveal.Session(small_folder, document, draft=draft).ask("Why?", max_new_tokens=20)
        for draft in (None, smaller)
    )
    assert drafted.text == plain.text
    assert drafted.drafted_tokens > 100 > drafted.accepted_tokens


@pytest.mark.pretrained
def test_a_model_of_another_vocabulary_is_refused(folder, small_folder):
    with pytest.raises(FovealError, match="vocabulary is another"):
        foveal.Session(folder, draft=small_folder)


def test_only_what_the_grammar_allows_is_drafted(small_folder, free_drafts):
    session = foveal.Session(small_folder, foveal.Document("a", "[1, 2] or [3] is no list. " * 9))
    drafted, schema = [], {"type": "array", "items": {"type": "integer"}, "minItems": 20}
    before_forward(
        session.model.engine.model,
        lambda spans: drafted.extend(spans[0].tokens[1:] if spans[0].is_tentative else ()),
    )
    session.ask("Which?", schema=schema, temperature=1, max_new_tokens=40)
    assert set() < set(session.model.opened.tokenizer.decode(drafted)) <= set("[]-, \n0123456789")


@pytest.mark.parametrize(("family", "is_measured"), [("llama", True), ("stablelm", False)])
def test_drafts_end_where_passes_show_that_they_do_not_pay(start, monkeypatch, family, is_measured):
    engine, prompt, clock = start(family), tokens(20)[0].tolist(), [0]
    expected = answer(engine, prompt)
    monkeypatch.setattr(Speculation, "clock", MEASURING)
    monkeypatch.setattr("foveal.engine.drafts.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    sizes = []

    def take_a_step_for_each_token(spans):
        sizes.append(len(spans[0].tokens))
        clock[0] += sizes[-1]

    class Doubtful:
        layers, lead, added = (), 0, 0

        def add(self, token, state):
            self.added += 1

        def guesses(self):
            return iter([(0, 0.4)] * (self.added > 2))

    before_forward(engine.model, take_a_step_for_each_token)
    assert answer(engine, prompt, proposer=Doubtful()) == expected
    assert (sizes.count(2) < 8) == is_measured
    assert 2 in sizes


def test_a_model_with_too_short_a_window_is_refused(small_folder, save_tiny):
    with pytest.raises(FovealError, match="window is under 1,024"):
        foveal.Session(small_folder, draft=save_tiny(max_position_embeddings=512))
