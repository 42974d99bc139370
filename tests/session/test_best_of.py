"""Best-of-n in a session: the samples, the judges and the turn that results."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

import foveal
from foveal.decode import BestOf, best_of_nash
from foveal.engine.engine import Engine
from foveal.engine.request import Request, Usage
from foveal.errors import FovealError
from foveal.progress import listening

from helpers.chats import direct, save_family
from helpers.engines import before_forward, watch_tokens
from helpers.sessions import filed, library, watch_prompts

pytestmark = pytest.mark.filterwarnings("ignore:the judge hardly ever")

DOCUMENT = filed("a.txt", 0, 1800)


def by_order(question, firsts, seconds):
    return [float(a > b) for a, b in zip(firsts, seconds, strict=True)]


def ask(session, best_of, **options):
    return session.ask("Why?", best_of=best_of, **{"max_new_tokens": 6} | options)


def texts(answer):
    return [sample.text for sample in answer.samples]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_samples_share_the_prompt_and_each_pass_and_equal_serial_ones(
    save_tiny, family, monkeypatch
):
    folder, batches, answers = save_tiny(family), [], []
    together = Engine.stream_together

    def serially(engine, requests, usages, on_progress):
        for place, (request, usage) in enumerate(zip(requests, usages, strict=True)):
            engine.pool.clear()
            for delta in together(engine, [replace(request, proposer=None)], [usage]):
                yield replace(delta, choice=place)

    for stream in (together, serially):
        monkeypatch.setattr(Engine, "stream_together", stream)
        session = foveal.Session(folder, DOCUMENT, cache=False)
        batches.append([])
        before_forward(session.model.engine.model, batches[-1].append)
        torch.manual_seed(5)
        answers.append(ask(session, BestOf(4, judge=by_order), temperature=1, max_new_tokens=12))

    batched, serial = answers
    assert (batched.samples, batched.sources) == (serial.samples, serial.sources)
    assert len(set(texts(batched))) == 4
    assert batched.text == max(texts(batched))
    decoding = [spans for spans in batches[0] if spans[0].num_logits]
    assert len(decoding) <= 12 + 2
    read = sum(len(span.tokens) for spans in batches[0] for span in spans if not span.num_logits)
    assert read == batched.prompt_tokens - 1
    assert batched.cached_tokens == 0


def test_the_turn_is_the_chosen_samples(small_folder):
    session = foveal.Session(small_folder, DOCUMENT)
    plain = ask(session, None)
    for place in (0, 2):
        session.reset()
        chosen = ask(session, BestOf(3, reward=lambda _, answers, at=place: np.eye(3)[at]))
        assert [sample.chance for sample in chosen.samples] == list(np.eye(3)[place])
        assert (texts(chosen)[0], chosen.text) == (plain.text, texts(chosen)[place])
        assert (chosen.sources == plain.sources) == (place == 0)
    assert session.turns == (chosen,)
    other = foveal.Session(session.model, DOCUMENT)
    other.restore(session.state())
    assert (other.turns[0].text, other.turns[0].sources) == (chosen.text, chosen.sources)
    again = session.retry(best_of=BestOf(3, judge=by_order), temperature=0, max_new_tokens=6)
    assert texts(again) == texts(chosen)  # At temperature 0, they repeat.
    assert ask(session, 1).samples == ()


def test_a_cycle_of_preferences_gives_a_draw_from_its_equilibrium(narrow):
    cycle = np.array([[0.5, 0.9, 0.3], [0.1, 0.5, 0.6], [0.7, 0.4, 0.5]])
    best_of = BestOf(3, judge=lambda *_: [cycle[pair] for pair in permutations(range(3), 2)])
    places = []
    for _ in range(24):
        answer = ask(foveal.Session(narrow), best_of, temperature=2, max_new_tokens=3)
        assert [x.chance for x in answer.samples] == pytest.approx([1 / 7, 2 / 7, 4 / 7])
        places.append(texts(answer).index(answer.text))
    assert 0 < places.count(0) < places.count(2)


def test_the_model_judges_by_its_letters_and_reads_only_the_pairs(small_folder, store, monkeypatch):
    options = {"weights": "float32", "threshold": 0}
    session = foveal.Session(small_folder, DOCUMENT, **options)
    plain = ask(session, None)
    session.reset()
    engine, stored, prompts, steps = session.model.engine, set(store.rglob("*")), [], {}
    seen, submit = watch_tokens(engine.model), engine.submit

    def watched(request, handle):
        prompts.append(request.prompts[0])
        return submit(request, handle)

    monkeypatch.setattr(engine, "submit", watched)
    monkeypatch.setattr("foveal.session.selection.equilibrium", spy := Spy(best_of_nash))
    with listening(lambda step: steps.update({step.name: (step.done, step.total)})):
        answer = ask(session, 3)
    assert (steps["Writing"], steps["Judging"]) == ((3, 3), (6, 6))
    assert len(seen) < sum(len(ids) - plain.prompt_tokens + 30 for ids in prompts)
    assert set(store.rglob("*")) == stored

    model, tokenizer = foveal.load(small_folder, **options), foveal.load_tokenizer(small_folder)
    vocabulary = [tokenizer.decode([token]).strip() for token in range(len(tokenizer))]
    letters = [[t for t, text in enumerate(vocabulary) if text == letter] for letter in "AB"]
    for (i, j), ids in zip(permutations(range(3), 2), prompts[3:], strict=True):
        first, second = tokenizer.decode(ids).split("Response A:")[1].split("Response B:")
        assert (texts(answer)[i] in first, texts(answer)[j] in second) == (True, True)
        odds = model(torch.tensor([ids])).logits[0, -1].softmax(-1)
        a, b = (odds[tokens].sum().item() for tokens in letters)
        assert spy.argument[i, j] == pytest.approx(a / (a + b), abs=5e-3)
    assert ask(session, None).cached_tokens > plain.prompt_tokens - 30


def test_a_cache_that_forgets_reads_the_question_again_for_one_pair_at_most(save_tiny):
    session = foveal.Session(save_family(save_tiny, "qwen3", family="qwen3_5_text"), cache=False)
    seen = watch_tokens(session.model.engine.model)
    answer = session.ask(DOCUMENT.text + "?" * 10, best_of=3, max_new_tokens=3, temperature=5)
    assert answer.prompt_tokens % 16 == 11  # So the usual snapshot lies past the question's end.
    assert len(set(texts(answer))) == 3
    assert len(seen) < 4 * answer.prompt_tokens


def test_the_bar_and_the_exact_share_are_those_of_the_writing(small_folder):
    model, steps = foveal.SharedModel(small_folder, threshold=0.05, cache=False), []
    with listening(lambda step: steps.append((step.name, step.total))):
        judged = ask(foveal.Session(model, DOCUMENT), 2)
    read = ("Reading", judged.prompt_tokens - 1)
    assert steps.index(read) < steps.index(("Writing", 2))  # Only the outermost total is a bar.
    model.engine.pool.clear()
    unjudged = ask(foveal.Session(model, DOCUMENT), BestOf(2, judge=by_order))
    assert judged.exact_fraction == unjudged.exact_fraction < 1


class Spy:
    def __init__(self, function):
        self.function = function

    def __call__(self, argument):
        self.argument = argument
        return self.function(argument)


@pytest.mark.parametrize("read", ["passages", "parts"])
def test_long_documents(narrow, read):
    answer = ask(foveal.Session(narrow, library(1000), passage_tokens=300), 2, read=read)
    assert (answer.read.mode, len(answer.samples)) == (read, 2)
    assert answer.text in texts(answer)
    assert all(part.samples == () for part in answer.parts)


def test_answers_that_do_not_fit_after_the_documents_are_judged_without(narrow, prompts):
    ids = narrow.opened.tokenizer.encode(DOCUMENT.text * 2)[:900]
    document = foveal.Document("a.txt", narrow.opened.tokenizer.decode(ids))
    with pytest.warns(UserWarning, match="without the documents"):
        ask(foveal.Session(narrow, document, read="whole"), 2, max_new_tokens=20)
    assert ["a.txt" in prompt for prompt in prompts] == [True, True, False, False]


def test_under_a_budget_one_cache_serves_all_and_whole_answers_win(save_tiny):
    folder = save_family(save_tiny, "qwen3")
    session = foveal.Session(folder, reasoning=True, memory="50MB", cache=False)
    scripts = iter([f'<think>\nHm.\n</think>\n\n"{x}"' for x in ("a", "c" * 99, "a", "b")])
    direct(session.model.engine, lambda request: next(scripts))  # It fails on a shared pass.
    heard, schema = [], {"type": "string"}
    best_of = BestOf(4, judge=by_order)
    answer = ask(session, best_of, schema=schema, on_reasoning=heard.append, max_new_tokens=30)
    assert (answer.parsed, heard) == ("b", ["Hm."])
    assert [sample.chance for sample in answer.samples] == [0, 0, 0, 1]


@pytest.mark.parametrize("name", ["granite3", "gpt-oss"])
def test_a_thinker_judges_after_the_prompt_that_it_has_cached(save_tiny, name, monkeypatch):
    session = foveal.Session(save_family(save_tiny, name), reasoning_budget=3, cache=False)
    prompts = watch_prompts(session.model, monkeypatch)
    answer = ask(session, 4, schema={"enum": [1, 2, 3]}, temperature=5, max_new_tokens=None)
    assert answer.parsed in (1, 2, 3)
    assert prompts[-1].startswith(prompts[0][: prompts[0].index("Why?")])
    assert prompts[-1].endswith("The better one is Response")


@pytest.mark.parametrize("passes", [2, 9])  # While it writes, and while it judges.
def test_an_interruption_adds_no_turn_and_leaves_nothing_running(small_folder, passes):
    session, count = foveal.Session(small_folder, cache=False, draft=None), iter(range(999))

    def interrupt(spans):
        if next(count) == passes:
            raise KeyboardInterrupt

    before_forward(session.model.engine.model, interrupt)
    with pytest.raises(KeyboardInterrupt):
        ask(session, 3, max_new_tokens=3)
    assert session.turns == ()
    expected = ask(foveal.Session(small_folder, cache=False), 3)
    assert "".join(session.stream("Why?", best_of=3, max_new_tokens=6)) == expected.text


def test_closing_a_joint_stream_cancels_every_request(narrow):
    engine, usages = narrow.engine, [Usage(), Usage()]
    stream = engine.stream_together([Request([[5, 6]], max_new_tokens=50)] * 2, usages)
    next(stream)
    stream.close()
    engine.step()
    assert engine.scheduler.requests == []


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        *(("from 1 to 64", lambda count=count: count) for count in (0, 65, 2.0, True, "4")),
        ("exclude each other", lambda: BestOf(2, judge=by_order, reward=max)),
        ("as reward=", lambda: BestOf(2, judge=lambda questions, answers: [])),
        ("two lists", lambda: BestOf(2, reward=by_order)),
        ("must return 2 numbers", lambda: BestOf(2, reward=lambda questions, answers: [1])),
        ("probabilities", lambda: BestOf(2, judge=lambda *_: [2, 3])),
    ],
)
def test_mistakes(narrow, cause, make):
    session = foveal.Session(narrow)
    with pytest.raises(FovealError, match=cause):
        ask(session, make())
    assert session.turns == ()
