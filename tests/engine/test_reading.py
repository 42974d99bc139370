import pytest

import foveal
from foveal.engine.reading import prefill

from helpers.models import LONGROPE, assert_same, enabled, tiny, tokens


@pytest.mark.parametrize(
    ("changes", "length", "stops"),
    [({}, 1025, [512, 1024, 1025]), (LONGROPE, 900, [601, 900]), (LONGROPE, 550, [512, 550])],
)
def test_chunks_equal_one_pass(changes, length, stops):
    dense, ids = tiny("phi3", **changes), tokens(length + 1)
    model = enabled(dense)
    cache, done = foveal.Cache(model), []
    prefill(model, ids[0, :-1].tolist(), cache, done.append)
    assert done == stops
    assert_same(model(ids[:, -1:], cache=cache).logits, dense(ids).logits[:, -1:])
