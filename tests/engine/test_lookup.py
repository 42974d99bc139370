import math
import random

import pytest

from foveal.engine.drafts import MAX_DRAFT_TOKENS, choose_draft
from foveal.engine.lookup import Lookup


def following(text, answer):
    """What comes after the latest longest match of the answer's end, by brute force."""
    whole = text + answer
    for length in range(len(answer), 0, -1):
        for end in range(len(whole) - 1, length - 1, -1):
            if whole[end - length : end] == answer[-length:]:
                return whole[end:]
    return []


@pytest.mark.parametrize("seed", range(5))
def test_a_draft_continues_the_longest_match(seed, monkeypatch):
    rng = random.Random(seed)
    text, answer = rng.choices(range(4), k=rng.randrange(1, 200)), []
    monkeypatch.setattr("foveal.engine.lookup._QUOTATION", 99)
    lookup = Lookup(text)
    for token in rng.choices(range(5), k=40):
        assert choose_draft(lookup.guesses(), 0, 7) == following(text, answer)[:7]
        lookup.add(token)
        answer.append(token)


def test_a_quotation_is_taken_up_again_after_an_edit():
    the, typo, mended = 50, 51, 52
    lookup = Lookup([*range(10), typo, the, *range(10, 20), the, 30, 31])
    for token in [*range(10), mended, the]:
        lookup.add(token)
    assert choose_draft(lookup.guesses(), 0.1, 3) == [10, 11, 12]


def test_drafts_grow_with_the_match_and_shrink_with_their_cost():
    def lengths(cost):
        lookup = Lookup(range(200))
        return [lookup.add(i) or len(choose_draft(lookup.guesses(), cost, 99)) for i in range(100)]

    cheap, dear = lengths(0.2), lengths(0.6)
    assert cheap[0] < cheap[8] < cheap[32]
    assert (dear[0], cheap[-1]) == (0, MAX_DRAFT_TOKENS)
    assert all(a >= b for a, b in zip(cheap, dear, strict=True))
    assert cheap != dear


def test_matches_that_keep_failing_stop_being_drafted():
    lookup, drafted = Lookup(range(1000)), []
    for start in range(0, 400, 10):
        for token in range(start, start + 2):  # Each pair matches, and never goes on.
            lookup.add(token)
        drafted.append(len(choose_draft(lookup.guesses(), 0.3, 9)))
    assert drafted[0] > 0 == sum(drafted[10:])


@pytest.mark.parametrize("seed", range(20))
def test_the_length_is_the_best_by_enumeration(seed):
    rng = random.Random(seed)
    odds, cost = [rng.random() ** 0.2 for _ in range(9)], rng.random() / 2
    speeds = [sum(math.prod(odds[:i]) for i in range(n + 1)) / (1 + cost * n) for n in range(10)]
    assert len(choose_draft(enumerate(odds), cost, 9)) == speeds.index(max(speeds))
