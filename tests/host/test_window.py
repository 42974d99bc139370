"""A sliding window's pages, against a plain list of every row."""

import random

import numpy as np
import pytest

from foveal.host.layout import Shape
from foveal.host.window import HostWindow

SHAPE = Shape(1, 2, 8)


def rows(numbers):
    return np.broadcast_to(np.float32(numbers)[:, None], SHAPE.rows(len(numbers)))


@pytest.mark.parametrize("size", [2, 24, 129, 300])
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_steps_skips_snapshots_and_returns(size, seed):
    dice, window, text = random.Random(seed), HostWindow(SHAPE, size), []
    for _ in range(150):
        action = dice.choice(["add", "add", "add", "keep", "return"])
        if action == "add":  # More than a window leaves a gap, as a stored segment does.
            start = len(text)
            text += [dice.randrange(2000) for _ in range(dice.choice([1, 1, 5, 128, 400]))]
            new = rows(text[max(start, len(text) + 1 - size) :])
            window.extend(new, -new, len(text))
            assert window.nbytes <= SHAPE.page_bytes("float16") * (size // 128 + 2) * 4
        elif action == "keep":
            window.kept = [*window.kept[-1:], len(text)]
        else:
            wanted = dice.choice([*window.kept, max(len(text) - dice.choice([1, 3, 200]), 0)])
            length = window.reachable(wanted)
            assert max([0, *(n for n in window.kept if n <= wanted)]) <= length <= wanted
            window.truncate(length)
            window.kept = [n for n in window.kept if n <= length]
            del text[length:]
        expected = rows(text[max(len(text) + 1 - size, 0) :])
        assert np.array_equal(window.gather(0, 0), expected)
        assert np.array_equal(window.gather(0, 1), -expected)


def test_a_number_beyond_float16_widens_the_pages():
    window = HostWindow(SHAPE, 200)
    window.extend(rows(range(150)), rows(range(150)), 150)
    window.extend(rows([1e6]), rows([2]), 151)
    assert np.array_equal(window.gather(0, 0), rows([*range(150), 1e6]))


def test_rows_that_do_not_fill_the_window_are_refused():
    with pytest.raises(ValueError, match=r"needs rows of \[1, 2, 23, 8\]"):
        HostWindow(SHAPE, 24).extend(rows(range(9)), rows(range(9)), 100)
