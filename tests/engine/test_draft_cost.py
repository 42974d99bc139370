"""How long a draft is, given what passes and guesses take."""

import random

import pytest

from foveal.engine.draft_cost import DraftCost
from foveal.engine.drafts import Effort, choose_draft


@pytest.mark.parametrize("truth", [0.03, 0.3, 0.8])
def test_the_share_follows_noisy_passes_whatever_the_first_guess(truth):
    rng, cost = random.Random(0), DraftCost(0.15)
    cost.record(0, 5.0)  # The first pass maps the weights.
    for drafted in rng.choices([0, 0, 3, 7], k=100):
        cost.record(drafted, 0.01 * (1 + truth * drafted) * rng.uniform(0.95, 1.05))
    assert cost.share() == pytest.approx(truth, rel=0.15, abs=0.02)
    assert cost.step_seconds == pytest.approx(0.01, rel=0.05)


def test_drafting_returns_after_a_slow_moment():
    cost = DraftCost(0.15)
    for drafted, seconds in [(0, 1), (8, 500), (8, 500)]:
        cost.record(drafted, seconds)
    assert 0.7 < cost.share() < 1
    for _ in range(500):
        cost.record(0, 1)
    assert cost.share() < 0.2


def test_company_makes_a_drafted_token_dearer():
    cost = DraftCost(0.1)
    # Eight answers take 1.7 steps for eight tokens, and a ninth token adds 0.1.
    assert [cost.share(1), cost.share(8)] == pytest.approx([0.1, 0.1 / (1.7 / 8)])


@pytest.mark.parametrize(("seconds", "made"), [(0, 5), (0.1, 3), (0.3, 2), (0.7, 0)])
def test_a_guess_that_takes_work_is_made_only_if_it_should_pay(seconds, made):
    work = []

    def guesses():
        while True:
            yield Effort(seconds, 0.7)
            work.append(seconds)
            yield 7, 0.7

    speeds = [sum(0.7**i for i in range(n + 1)) / (1 + (0.05 + seconds) * n) for n in range(6)]
    assert choose_draft(guesses(), 0.05, 5, step_seconds=1) == [7] * made
    assert len(work) == made == speeds.index(max(speeds))
