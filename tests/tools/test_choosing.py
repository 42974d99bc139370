"""Which layers a conversion keeps, and the facts that it measures with."""

import pytest
from transformers import AutoModelForCausalLM

from foveal.loading.opened import open_model
from foveal.tools.convert import choosing
from foveal.tools.convert.choosing import Chooser, Windows
from foveal.tools.convert.facts import COUNTING, RANKING, REPORT, make_trials

from helpers.text import prose

USED = [1, 4]


@pytest.fixture(scope="module")
def opened(save_tiny):
    """Six layers, of which only those in `USED` add their attention to the hidden states."""
    folder = save_tiny(num_hidden_layers=6)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for number in set(range(6)) - set(USED):
        model.model.layers[number].self_attn.o_proj.weight.data.zero_()
    model.save_pretrained(folder)
    return open_model(str(folder), "float32")


@pytest.fixture
def chooser(opened):
    return Chooser(Windows(opened, 8, 2), opened.tokenizer.encode(prose(1000)), 256)


def test_the_layers_that_use_the_text_rank_first(chooser):
    assert chooser.choose(2) == USED


@pytest.mark.parametrize(
    ("found", "expected"), [([0, 35, 36, 38, 39, 40, 40], 2), ([0] * 6 + [9], 5)]
)
def test_the_fewest_layers_that_keep_recall_stay(chooser, monkeypatch, found, expected):
    def recall(harness, trials):
        layers = harness.model.config["converted_layers"]
        count = sum(layer["window"] is None for layer in layers)
        others = [count < len(layers)] * 9  # Facts that the original misses do not count.
        return [fact < found[count] for fact in range(40)] + others

    monkeypatch.setattr(choosing, "recall", recall)
    assert len(chooser.choose(None)) == expected


def test_a_model_that_finds_no_fact_keeps_no_layer(chooser):
    with pytest.warns(UserWarning, match="finds no planted fact"):
        assert chooser.choose(None) == []


def test_each_fact_is_in_its_context_once_and_no_two_uses_share_one(opened):
    ids, asked = opened.tokenizer.encode(prose(12_000)), []
    for kinds in (RANKING, COUNTING, REPORT):
        trials = make_trials(opened, ids, 2048, kinds, contexts=2)
        for trial in trials:
            text = opened.tokenizer.decode(trial.context)
            assert [text.count(fact.answer) for fact in trial.facts] == [1] * 16
            assert len({fact.question for fact in trial.facts}) == 16
        facts = [fact for trial in trials for fact in trial.facts]
        asked.append({fact.question for fact in facts})
    assert len(set.union(*asked)) == sum(map(len, asked))
