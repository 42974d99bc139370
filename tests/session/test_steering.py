"""Junction steering in a session, against `JunctionSteering` under `generate`."""

import pytest
import torch

import foveal
from foveal.decode import BestOf, JunctionSteering, Steering
from foveal.errors import FovealError
from foveal.session.prompt import build_prompt

from helpers.chats import direct, save_family
from helpers.scripted import scripted


class Vowels:
    def __init__(self):
        self.seen = []

    def __call__(self, questions, answers):
        self.seen += zip(questions, answers, strict=True)
        return [2.0 * sum(map(answer.count, "aeiou")) for answer in answers]


@pytest.mark.parametrize(
    "options", [{}, {"threshold": 1.3, "top_k": 4}, {"threshold": 0, "weight": -2}], ids=str
)
def test_the_answer_and_the_texts_scored_are_those_of_generate(small_folder, options):
    exact, ours, theirs = {"weights": "float32", "threshold": 0}, Vowels(), Vowels()
    session = foveal.Session(small_folder, cache=False, **exact)
    answer = session.ask("Why?", max_new_tokens=10, steer=Steering(ours, **options))

    model, tokenizer = foveal.load(small_folder, **exact), foveal.load_tokenizer(small_folder)
    ids = torch.tensor([build_prompt(session.model.opened.tokenizer, [], "Why?")])
    steering = JunctionSteering(
        theirs, tokenizer, ids, prompts=["Why?"], eos_token_id=[], **options
    )
    output = model.generate(ids, logits_processor=[steering], max_new_tokens=10, do_sample=False)
    assert answer.text == tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    assert sorted(ours.seen) == sorted(theirs.seen)
    assert steering.junctions > 0
    assert answer.text != session.retry(max_new_tokens=10, temperature=0).text


def test_drafts_change_neither_the_text_nor_the_rewards_calls(tmp_path):
    folder, results = scripted(tmp_path, ["a", "b", "e", "d", "a"]), []
    for draft in (None, "auto"):
        session, reward = foveal.Session(folder, draft=draft, cache=False), Vowels()
        torch.manual_seed(1)
        steer = Steering(reward, threshold=0, weight=0.3)
        answer = session.ask("a b e d a", max_new_tokens=40, temperature=0.5, steer=steer)
        results.append((answer.text, reward.seen))
    assert results[0] == results[1]
    assert answer.accepted_tokens > 0


def test_a_reward_can_end_the_answer_by_a_stop_token_that_is_a_word(tmp_path):
    folder = scripted(tmp_path, ["a", "b", "c", "d", "<end>"], generation={"eos_token_id": [0, 8]})
    steer = Steering(lambda _, answers: [-1e4 * len(x) for x in answers], threshold=0)
    session, reward = foveal.Session(folder), Vowels()
    assert session.ask("?", max_new_tokens=1, steer=Steering(reward, threshold=0)).new_tokens == 1
    assert sorted({answer for _, answer in reward.seen}) == ["", "?", "a", "b", "c", "go"]
    assert session.ask("?", steer=steer, max_new_tokens=9).text == ""


def test_reasoning_is_neither_steered_nor_scored(save_tiny):
    session, reward = foveal.Session(save_family(save_tiny, "qwen3"), reasoning=True), Vowels()
    direct(session.model.engine, lambda request: "<think>\nHm, 1234.\n</think>\n\nYes, it is.")
    answer = session.ask("Why?", steer=Steering(reward, threshold=0, weight=0.01))
    assert (answer.reasoning, answer.text) == ("Hm, 1234.", "Yes, it is.")
    assert ("Why?", "Yes, it is.") in reward.seen
    assert not any("Hm" in text or "123" in text for _, text in reward.seen)


@pytest.mark.parametrize("wanted", ["7", "8", "9"])
def test_it_chooses_within_a_schema_and_steers_every_sample(narrow, wanted):
    steer = Steering(lambda _, answers: [1e3 * (x == wanted) for x in answers], threshold=0)
    best_of, schema = BestOf(3), {"enum": [7, 8, 9]}
    answer = foveal.Session(narrow).ask("Why?", schema=schema, steer=steer, best_of=best_of)
    assert [sample.text for sample in answer.samples] == [wanted] * 3


def test_a_checkpoints_rare_settings_still_hold(tmp_path):
    folder = scripted(tmp_path, ["a", "b", "<end>"], generation={"bad_words_ids": [[5]]})
    steer = Steering(
        lambda _, texts: [1e4 * (2 * ("a" in x) + ("go" in x)) for x in texts], threshold=0
    )
    assert foveal.Session(folder).ask("?", steer=steer, max_new_tokens=1).text == "go"


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("two lists", lambda: "a/name"),
        ("two lists", lambda: lambda answers: []),
        ("top_k", lambda: Steering(Vowels(), top_k=1)),
        ("entropy", lambda: Steering(Vowels(), threshold=-1)),
        ("finite", lambda: Steering(lambda _, texts: [None] * len(texts), threshold=0)),
    ],
)
def test_mistakes(narrow, cause, make):
    session = foveal.Session(narrow)
    with pytest.raises(FovealError, match=cause):
        session.ask("Why?", steer=make(), max_new_tokens=2)
    assert session.turns == ()
