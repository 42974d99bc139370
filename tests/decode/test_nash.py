import numpy as np
import pytest
import torch

import foveal
from foveal.decode import ChatJudge, best_of_nash, duality_gap, generate_nash, nash_mirror_descent
from foveal.errors import FovealError

from helpers.models import SMOL, enabled, tiny, watch_tokens
from helpers.words import numbers

CYCLE = [[0.5, 0.9, 0.3], [0.1, 0.5, 0.6], [0.7, 0.4, 0.5]]
EQUILIBRIUM = np.array([1, 2, 4]) / 7
SOLVERS = pytest.mark.parametrize("solver", [best_of_nash, nash_mirror_descent])
WORDS = numbers()
WORDS.chat_template = "{{ messages[0].content }} <end>"


def game(size):
    upper = np.triu(np.random.default_rng(size).uniform(-0.5, 0.5, (size, size)), 1)
    return 0.5 + upper - upper.T


def by_remainder(prompt, firsts, seconds):
    return [CYCLE[int(a or 0) % 3][int(b or 0) % 3] for a, b in zip(firsts, seconds, strict=True)]


@pytest.mark.parametrize(("solver", "slack"), [(best_of_nash, 1e-9), (nash_mirror_descent, 0.01)])
def test_a_known_cycle(solver, slack):
    assert solver(CYCLE) == pytest.approx(EQUILIBRIUM, abs=slack)
    assert duality_gap(CYCLE, solver(CYCLE)) < slack


@pytest.mark.parametrize("size", [1, 2, 7, 33])
def test_no_response_beats_the_mixture(size):
    preferences = game(size)
    mixture = best_of_nash(preferences)
    assert mixture.min() >= 0
    assert mixture.sum() == pytest.approx(1)
    assert (mixture @ preferences).min() == pytest.approx(0.5)
    assert duality_gap(preferences, nash_mirror_descent(preferences, steps=2000)) < 0.01


@SOLVERS
def test_a_narrow_winner_over_all_beats_a_higher_mean_win_rate(solver):
    preferences = np.array([[0.5, 0.4, 1.0], [0.6, 0.5, 0.6], [0.0, 0.4, 0.5]])
    slack = 0 if solver is best_of_nash else 0.05
    assert solver(preferences) == pytest.approx([0, 1, 0], abs=slack)


@SOLVERS
def test_a_bias_for_the_first_position_cancels(solver):
    assert solver(np.array(CYCLE) + 0.1) == pytest.approx(solver(CYCLE))
    assert solver(np.full((3, 3), 0.9)) == pytest.approx([1 / 3] * 3)


def test_a_hesitant_judge_has_the_same_equilibrium():
    hesitant = 0.5 + 1e-10 * (np.array(CYCLE) - 0.5)
    assert best_of_nash(hesitant) == pytest.approx(EQUILIBRIUM, abs=1e-4)


def test_mirror_descent_follows_the_multiplicative_updates():
    preferences, iterates = game(5), []
    anchor = mixture = np.full(5, 0.2)
    for _ in range(4):
        factors = np.exp(preferences @ mixture / 0.3)
        anchor = anchor * factors / (anchor @ factors)
        iterates.append(mixture := anchor * factors / (anchor @ factors))
    assert nash_mirror_descent(preferences, beta=0.3, steps=4) == pytest.approx(
        np.mean(iterates, 0)
    )
    assert nash_mirror_descent(preferences, beta=1e-6).sum() == pytest.approx(1)


def test_the_gap_is_the_best_reply_less_the_worst():
    preferences, mixture = game(5), np.arange(5) / 10
    expected = (preferences @ mixture).max() - (mixture @ preferences).min()
    assert duality_gap(preferences, mixture) == pytest.approx(expected)


@SOLVERS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_tensors_give_tensors(solver, dtype):
    mixture = solver(torch.tensor(CYCLE, dtype=dtype, requires_grad=True))
    assert mixture.dtype == (torch.float32 if dtype == torch.bfloat16 else dtype)
    assert mixture.numpy() == pytest.approx(EQUILIBRIUM, abs=0.01)


@SOLVERS
@pytest.mark.parametrize(
    ("preferences", "message"),
    [
        ([], "square"),
        ([[0.5, 0.5]], "square"),
        ([[0.5, 0.5], [0.5]], "rows of one length"),
        ([[0.5, None], [0.5, 0.5]], "finite"),
        ([[0, 2], [-2, 0]], "sigmoid"),
    ],
)
def test_bad_matrices(solver, preferences, message):
    with pytest.raises(FovealError, match=message):
        solver(preferences)


def test_bad_arguments():
    model = tiny()
    for call, message in [
        (lambda: nash_mirror_descent(CYCLE, beta=0), "beta"),
        (lambda: nash_mirror_descent(CYCLE, steps=0), "steps"),
        (lambda: duality_gap(CYCLE, [1, 2, 4]), "sum to 1"),
        (lambda: generate_nash(model, WORDS, ["5"], by_remainder), "one text"),
        (lambda: generate_nash(model, WORDS, "5", model), "ChatJudge"),
        (lambda: generate_nash(model, WORDS, "5", by_remainder, do_sample=False), "sampled"),
        (lambda: generate_nash(model, WORDS, "5", lambda *_: 1, max_new_tokens=1), "must return"),
    ]:
        with pytest.raises(FovealError, match=message):
            call()


def test_responses_are_judged_in_both_orders_and_seeds_repeat(reload):
    plain, results = tiny(), []
    for model in (plain, enabled(plain), reload(plain)):
        torch.manual_seed(3)
        results.append(generate_nash(model, WORDS, "5", by_remainder, samples=19, max_new_tokens=1))
    assert len({(result.response, *result.responses) for result in results}) == 1
    result = results[0]
    kinds = np.array([int(response or 0) % 3 for response in result.responses])
    assert len(set(result.responses)) == len(result.responses) < 19
    assert np.array_equal(result.preferences, np.array(CYCLE)[kinds][:, kinds])
    assert np.bincount(kinds, result.mixture) == pytest.approx(EQUILIBRIUM)


def test_the_response_is_drawn_from_the_solvers_mixture():
    def solver(preferences):
        return [0.7, 0.3] + [0] * (len(preferences) - 2)

    model, options = tiny(num_hidden_layers=1), {"solver": solver, "max_new_tokens": 1}
    results = [generate_nash(model, WORDS, "5", by_remainder, **options) for _ in range(80)]
    counts = np.bincount([result.responses.index(result.response) for result in results])
    assert counts / 80 == pytest.approx([0.7, 0.3], abs=0.13)


def test_equal_samples_need_no_judge_and_the_prompt_stays_text():
    model = tiny()
    seen = watch_tokens(model)
    result = generate_nash(model, WORDS, "5 <end>", pytest.fail, top_k=1, max_new_tokens=1)
    assert (result.responses, result.mixture.tolist()) == ([result.response], [1])
    assert seen.count(WORDS.eos_token_id) == 1


@pytest.mark.pretrained
@pytest.mark.filterwarnings("error:the judge hardly")
def test_smollm2_judges_its_own_answers(tokenizer):
    model = foveal.load(SMOL)
    judge = ChatJudge(model, tokenizer)
    result = generate_nash(model, tokenizer, "Tell a story.", judge, samples=2, max_new_tokens=8)
    first, second = result.responses
    assert result.response == (
        first if result.preferences[0, 1] > result.preferences[1, 0] else second
    )
