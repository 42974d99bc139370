import math
from itertools import combinations, combinations_with_replacement, product

import numpy as np
import pytest
import torch

from foveal.decode import plan_temperatures
from foveal.decode.temperatures import _descend, _relaxed
from foveal.errors import FovealError


def passing(rates, allocation):
    return 1 - ((1 - rates) ** np.array(allocation)).prod(1).mean()


def plan_of(rates, budget, **options):
    return plan_temperatures(rates, None, range(len(rates[0])), budget=budget, **options)


# Case 1159 needs the search around the rounded mixture, and 1397 the descent after it.
@pytest.mark.parametrize("seed", [*range(20), 1159, 1397])
def test_small_cases_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    questions, size, budget = rng.integers([2, 1, 1], [12, 7, 8]).tolist()
    rates = rng.random((questions, size)) ** 3
    choices = combinations_with_replacement(range(size), budget)
    best = max(passing(rates, np.bincount(choice, minlength=size)) for choice in choices)
    singles = [passing(rates, budget * row) for row in np.eye(size)]
    plan = plan_of(rates, budget, folds=2)
    assert sum(plan.mixture.values()) == budget
    assert passing(rates, [plan.mixture.get(t, 0) for t in range(size)]) == pytest.approx(best)
    assert (plan.pass_mixture, plan.pass_single) == pytest.approx((best, max(singles)))
    assert plan.temperature == np.argmax(singles)
    assert plan.pass_uniform == pytest.approx(passing(rates, [budget / size] * size))


@pytest.mark.parametrize("budget", [3, 61, 1024])
def test_the_relaxed_optimum_bounds_the_mixture(budget):
    rates = np.random.default_rng(0).random((41, 17)) ** 8 / budget
    plan, relaxed = plan_of(rates, budget, folds=2), _relaxed(np.log1p(-rates), budget)
    assert passing(rates, relaxed) >= plan.pass_mixture > plan.pass_single
    assert sum(plan.mixture.values()) == budget


def test_descent_recovers_from_a_poor_start():
    logs = np.log1p(-0.2 * np.eye(3))
    assert _descend(logs, np.array([9, 0, 0])).tolist() == [3, 3, 3]


@pytest.mark.parametrize("budget", [1, 5, 10**6])
def test_identical_questions_need_one_temperature(budget):
    plan = plan_of([[0.1, 0.3, 0.3, 0.2]] * 5, budget)
    assert (plan.temperature, plan.mixture, plan.gain) == (1, {1: budget}, 0)


def test_the_best_temperature_depends_on_the_budget():
    rates = [[0.9, 0.2], [0.0, 0.2]]
    assert [plan_of(rates, budget).temperature for budget in (1, 9)] == [0, 1]


def test_mixing_wins_on_disjoint_groups():
    correct = torch.tensor([[50, 0, 0], [0, 0, 50], [0, 0, 0]]).repeat(9, 1)
    plan = plan_temperatures(correct, 100, [0.2, 0.8, 1.4], budget=8)
    assert plan.mixture == {0.2: 4, 1.4: 4}
    assert plan.held_out_mixture == pytest.approx(
        2 / 3 * (1 - math.comb(50, 4) / math.comb(100, 4))
    )
    assert plan.gain > 3 * plan.gain_error > 0


def test_a_greedy_sample_is_taken_once():
    plan = plan_temperatures([[9, 1], [0, 2]] * 3, 9, [0, 1], budget=7)
    assert plan.mixture == {0: 1, 1: 6}


def test_held_out_figures_count_the_subsets_of_real_samples():
    correct = np.array([[3, 0], [0, 3], [4, 1], [1, 2], [0, 1]])
    total = np.array([[5], [4], [6], [4], [5]])

    def solved(question, mixture):
        samples = np.arange(total[question, 0]) < correct[question, :, None]
        draws = product(*(combinations(samples[int(t)], count) for t, count in mixture.items()))
        return np.mean([any(map(any, draw)) for draw in draws])

    scores = []
    for q in range(5):
        rest = plan_temperatures(np.delete(correct, q, 0), np.delete(total, q, 0), [0, 1], budget=3)
        scores.append([solved(q, {rest.temperature: 3}), solved(q, rest.mixture)])
    plan, (single, mixed) = plan_temperatures(correct, total, [0, 1], budget=3), np.array(scores).T
    fixed = np.array([solved(q, {plan.temperature: 3}) for q in range(5)])
    gains = mixed - max(single, fixed, key=np.mean)
    assert [plan.held_out_single, plan.held_out_mixture] == pytest.approx(np.mean(scores, 0))
    assert [plan.gain, plan.gain_error] == pytest.approx([gains.mean(), gains.std(ddof=1) / 5**0.5])


def test_noise_in_the_counts_is_no_gain():
    correct = np.random.default_rng(0).binomial(32, 0.04, (1000, 4))  # Temperature has no effect.
    plan = plan_temperatures(correct, 32, range(4), budget=32, folds=2)
    assert abs(plan.gain) < 2 * plan.gain_error < 0.04
    assert plan.held_out_mixture == pytest.approx(1 - 0.96**32, abs=0.02)
    assert plan_of(correct / 32, 32, folds=2).gain > 0.1
    with pytest.warns(UserWarning, match="exceeds the 32 samples"):
        assert plan_temperatures(correct, 32, range(4), budget=33, folds=2).gain < 0.04


def test_tied_temperatures_raise_no_false_alarms():
    for seed in range(20):
        correct = np.random.default_rng(seed).binomial(32, 0.04, (100, 4))
        plan = plan_temperatures(correct, 32, range(4), budget=16, folds=5)
        assert plan.gain < 2 * plan.gain_error


def test_the_seed_chooses_the_folds():
    rates = np.random.default_rng(0).random((9, 4))
    first, again, other = (plan_of(rates, 2, folds=2, seed=seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.filterwarnings("error")
def test_degenerate_counts():
    assert plan_of([[0, 0]] * 3, 4).pass_mixture == 0
    assert plan_of([[1, 1]] * 3, 4000).held_out_mixture == 1
    alone = plan_of([[0.1, 0.4]], 2)
    assert alone.mixture == {1: 2}
    assert math.isnan(alone.gain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"correct": [1, 2]}, "questions, temperatures"),
        ({"temperatures": [1]}, "each column"),
        ({"temperatures": [1, 1]}, "distinct"),
        ({"total": [4, 4, 4]}, "broadcast"),
        ({"total": 1}, "from 0 to its total"),
        ({"total": None}, "probabilities"),
        ({"correct": [[0.5, 0.2]]}, "total=None"),
        ({"budget": 0}, "budget"),
        ({"folds": 1}, "folds"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"correct": [[1, 2]], "total": 4, "temperatures": [0.5, 1], "budget": 2}
    with pytest.raises(FovealError, match=message):
        plan_temperatures(**arguments | changes)
