"""`foveal ask --best-of` and `--steer`."""

import json

import pytest
from transformers import BertForSequenceClassification

import foveal
from foveal.decode import RewardModel, Steering


@pytest.fixture(scope="module")
def classifier(save_encoder):
    return save_encoder(BertForSequenceClassification, id2label={0: "sad", 1: "glad"})


@pytest.fixture
def ask(run, small_folder):
    common = "ask", "-q", "Why?", "-m", small_folder, "--max-new-tokens", 5, "--threads", 1
    return lambda *arguments: run(*common, *arguments)


@pytest.mark.filterwarnings("ignore:the judge hardly ever")
def test_the_flags_give_a_sessions_answer(ask, small_folder, classifier):
    model = BertForSequenceClassification.from_pretrained(classifier)
    reward = RewardModel(model, foveal.load_tokenizer(small_folder), label="glad")
    options = {"max_new_tokens": 5, "best_of": 2, "steer": Steering(reward, weight=50)}
    expected = foveal.Session(small_folder).ask("Why?", **options)
    result = ask("--steer", f"{classifier}:glad", "--steer-weight", 50, "--best-of", 2, "--json")
    fields = json.loads(result.out)
    assert fields["answer"] == expected.text
    assert fields["samples"] == [{"text": x.text, "chance": x.chance} for x in expected.samples]
    assert json.loads(ask("--json").out)["answer"] != expected.samples[0].text
    assert "the best of 2" in result.err[-1]


def test_mistakes(ask, small_folder, classifier, tmp_path):
    for cause, *arguments in [
        ("it has sad, glad", "--steer", classifier),
        ("it has sad, glad", "--steer", f"{classifier}:mad"),
        ("not a trained sequence classifier", "--steer", small_folder),
        ("cannot load the reward model", "--steer", tmp_path),
        ("finite", "--steer", f"{classifier}:sad", "--steer-weight", "nan"),
        ("give --steer too", "--steer-weight", 2),
        ("--best-of", "--best-of", 65),
    ]:
        result = ask(*arguments)
        assert result.code != 0
        assert cause in result.err[-1]
