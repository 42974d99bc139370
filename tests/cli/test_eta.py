import pytest

from foveal.cli.eta import Clock, PrefillClock
from foveal.progress import Step


@pytest.mark.parametrize("quadratic", [0, 1e-6])
def test_fits_a_quadratic_cost_despite_a_slow_start(quadratic):
    def elapsed(tokens):
        return 3 + 0.002 * tokens + quadratic * tokens**2

    clock = PrefillClock(32_000)
    assert clock.remaining() is None
    for done in range(512, 3000, 512):
        clock.record(done, elapsed(done))
    assert clock.remaining() == pytest.approx(elapsed(32_000) - elapsed(done))


def test_the_first_guess_already_expects_later_tokens_to_cost_more():
    clock = PrefillClock(10_240)
    clock.record(512, 1.0)
    assert 30 < clock.remaining() < 60  # A constant rate would say 19.


def test_an_even_pace_is_found_after_a_slow_start_and_held_in_a_stall():
    step, clock = Step("Copying", 100), Clock(0)
    clock.record(step, 0)
    assert clock.remaining(step, 5) is None
    for step.done in range(1, 11):
        clock.record(step, 20 + 2 * step.done)
    assert [clock.remaining(step, now) for now in (40, 41, 400)] == [180, 179, 178]
