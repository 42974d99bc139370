import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import foveal
from foveal.decode import JunctionSteering, RewardModel
from foveal.errors import FovealError

from helpers.models import SMOL, enabled, tiny, tokens
from helpers.words import SENTIMENT, numbers

WORDS = numbers()


def last_digit(prompts, responses):
    return [int(response[-1:] or 0) / 3 for response in responses]


class Spy:
    def __init__(self):
        self.seen = []

    def __call__(self, prompts, responses):
        self.seen += zip(prompts, responses, strict=True)
        return last_digit(prompts, responses)


def steer(ids, scorer=last_digit, **options):
    return JunctionSteering(scorer, WORDS, ids, **{"threshold": 0, "eos_token_id": []} | options)


def generate(model, ids, *processors, **options):
    torch.manual_seed(1)
    settings = {"do_sample": True, "max_new_tokens": 7, "attention_mask": ids != 0} | options
    return model.generate(ids, logits_processor=list(processors), **settings)


def reference(logits, threshold, weight, top_k):
    """One row's probabilities at temperature 1, by the paper's steps."""
    top = logits.argsort(descending=True)[:top_k]
    z = logits[top].double()
    if -(z.softmax(0) * z.log_softmax(0)).sum() >= threshold:
        z = z + weight * torch.tensor(last_digit([], [WORDS.decode([t], True) for t in top]))
    return torch.zeros(len(logits)).index_put((top,), z.softmax(0).float())


@pytest.mark.parametrize(("top_k", "weight"), [(3, 1.0), (7, -0.6), (500, 2)])
def test_steers_the_uncertain_rows_by_the_papers_formula(top_k, weight):
    ids, scores = tokens(3, 9), torch.randn(9, 128) * torch.logspace(-1, 2, 9)[:, None]
    scores[:, :2] = -1e3  # Special tokens, which add no text.
    before, steering = scores.clone(), steer(ids, threshold=0.9, weight=weight, top_k=top_k)
    expected = torch.stack([reference(row, 0.9, weight, top_k) for row in scores])
    torch.testing.assert_close(steering(ids, scores).softmax(-1), expected, atol=1e-5, rtol=0)
    assert torch.equal(scores, before)
    assert 0 < steering.junctions < steering.tokens == 9
    assert (steering.calls, steering.candidates) == (1, min(top_k, 128) * steering.junctions)


def test_generate_applies_temperature_after_the_gate_and_the_values():
    ids = tokens(5, 6)
    steering = steer(ids, threshold=1.5)
    outputs = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    output = generate(tiny(), ids, steering, temperature=0.1, max_new_tokens=1, **outputs)
    expected = torch.stack([reference(row, 1.5, 1, 10) for row in output.logits[0]])
    torch.testing.assert_close(output.scores[0].softmax(-1), (expected.log() / 0.1).softmax(-1))
    assert steering.junctions == 6  # At this temperature, none would have been one.


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({"threshold": math.log(10) + 1e-3}, False),
        ({"weight": 0}, False),
        ({"scorer": lambda prompts, _: [1e9] * len(prompts)}, True),
    ],
)
def test_neutral_settings_give_top_k_sampling(options, scores):
    model, ids = tiny(), tokens(5, 3)
    steering = steer(ids, **options)
    assert torch.equal(generate(model, ids, steering), generate(model, ids, top_k=10))
    assert steering.candidates == (3 * 7 * 10 if scores else 0)


def test_an_offset_in_the_values_favours_no_beam():
    model, ids = tiny(), tokens(5, 3)
    steering = steer(ids, lambda prompts, _: [50.0] * len(prompts), threshold=2.1)
    beams = {"do_sample": False, "num_beams": 3, "num_return_sequences": 3}
    assert torch.equal(generate(model, ids, steering, **beams), generate(model, ids, **beams))
    assert 0 < steering.junctions < steering.tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"num_return_sequences": 3}, {"num_beams": 7}, {"do_sample": False, "num_beams": 2}],
)
def test_the_scorer_sees_each_response_with_its_own_prompt(options):
    ids, spy = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]), Spy()
    output = generate(tiny(), ids, steer(ids, spy), **options)
    for row in output:
        texts = WORDS.batch_decode([row[:4], row[4:]], skip_special_tokens=True)
        assert tuple(texts) in spy.seen
    assert {prompt for prompt, _ in spy.seen} == {"5 6", "7 8 9 10"}


def test_greedy_output_is_the_same_alone_padded_enabled_loaded_and_assisted(reload):
    model, ids = tiny(), tokens(6, 2)
    ids[0, :2] = 0

    def run(model, ids, **options):
        return generate(model, ids, steer(ids, threshold=2), do_sample=False, **options)[:, -7:]

    expected = torch.cat([run(model, ids[:1, 2:]), run(model, ids[1:])])
    assert not torch.equal(expected, generate(model, ids, do_sample=False)[:, -7:])
    for each in (model, enabled(model), reload(model)):
        assert torch.equal(run(each, ids), expected)
    assert torch.equal(run(model, ids[1:], assistant_model=tiny()), expected[1:])


def test_finished_rows_and_forbidden_tokens_are_not_scored():
    ids, spy = torch.tensor([[1, 5, 1], [1, 6, 0], [1, 7, 8], [1, 9, 9]]), Spy()
    scores = torch.full((4, 128), -math.inf)
    scores[:3, [20, 33]] = torch.tensor([0.0, -1.0])
    steering = JunctionSteering(spy, WORDS, ids[:, :2], threshold=0, prompts=list("abcd"))
    result = steering(ids, scores)
    assert spy.seen == [("c", "8 20"), ("c", "8 33")]
    assert (steering.tokens, steering.junctions, steering.candidates) == (1, 1, 2)
    assert torch.equal(result[[0, 1, 3]], scores[[0, 1, 3]])
    assert result[2].softmax(-1)[[20, 33]].tolist() == pytest.approx([0.5, 0.5])


def test_a_calibrated_threshold_steers_its_share_of_other_prompts():
    model, ids, others = tiny(), tokens(4, 60), tokens(4, 60)
    generate(model, ids, calibration := steer(ids, threshold=math.inf))
    for share, slack in [(0, 0), (0.2, 0.07), (0.7, 0.07), (1, 0)]:
        steering = steer(others, threshold=calibration.threshold_for(share))
        generate(model, others, steering)
        assert steering.junctions / steering.tokens == pytest.approx(share, abs=slack)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": math.nan}, "threshold"),
        ({"weight": math.inf}, "weight"),
        ({"top_k": 1}, "top_k"),
        ({"prompts": "ab"}, "list of 2 texts"),
        ({"scorer": tiny()}, "RewardModel"),
        ({"scorer": lambda *_: 1.0}, "must return 20 numbers"),
        ({"scorer": lambda *_: [math.nan] * 20}, "finite"),
    ],
)
def test_bad_arguments(options, message):
    ids = tokens(3, 2)
    with pytest.raises(FovealError, match=message):
        steer(ids, **options)(ids, torch.randn(2, 128))


def test_misuse():
    steering = steer(ids := tokens(3, 2))
    for other in (ids.flip(0), ids[:1], ids[:, :2], ids[[0, 1, 1]]):
        with pytest.raises(FovealError, match="one for each batch"):
            steering(other, torch.randn(len(other), 128))
    with pytest.raises(FovealError, match="first generate"):
        steering.threshold_for(0.5)
    with pytest.raises(FovealError, match="from 0 to 1"):
        steering.threshold_for(20)


@pytest.mark.pretrained
def test_a_classifier_turns_smollm2_either_way(tokenizer):
    model, prompt = foveal.load(SMOL, weights="float32"), "I saw the film last night and it was"
    classifier = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    pieces = AutoTokenizer.from_pretrained(SENTIMENT)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    for label in ("POSITIVE", "NEGATIVE"):
        scorer = RewardModel(classifier, pieces, label=label)
        steering = JunctionSteering(scorer, tokenizer, ids)
        output = model.generate(ids, logits_processor=[steering], max_new_tokens=3)
        assert scorer([prompt], [tokenizer.decode(output[0, ids.shape[1] :])]).exp() > 0.9


def test_a_later_turn_needs_its_own_processor():
    model, ids = tiny(), tokens(5)
    steering = steer(ids)
    later = torch.cat([generate(model, ids, steering), tokens(3)], dim=1)
    with pytest.raises(FovealError, match="make one for each batch"):
        generate(model, later, steering)
