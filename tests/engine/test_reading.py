import pytest

import foveal
from foveal.engine.reading import prefill

from helpers.models import assert_same, enabled, tiny, tokens

LONGROPE = {
    "original_max_position_embeddings": 600,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}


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
