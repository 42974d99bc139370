import random

import pytest
import torch

import foveal
from foveal.ops.attend import attend


@pytest.mark.parametrize("threshold", [0, 0.01])
@pytest.mark.parametrize(("group", "head_dim"), [(1, 64), (3, 64), (7, 24), (4, 16), (2, 128)])
def test_no_bit_depends_on_chunks_or_threads(kernel, set_threads, threshold, group, head_dim):
    rng = random.Random(group)
    keys, values = torch.randn(2, 1, 1, 4300, head_dim)
    query = torch.randn(1, group, 4300, head_dim) * 3
    mask = torch.arange(4300)[None] != 70
    rules = {"softcap": 4.0, "sinks": torch.randn(4) + 5} if group == 4 else {}

    def part(start, stop):
        index = foveal.KVIndex(keys[:, :, :stop], values[:, :, :stop])
        return attend(query[:, :, start:stop], index, threshold, None, mask[:, :stop], **rules)[0]

    for start in (0, 400, 1950, 4000):
        set_threads(1)
        whole = part(start, start + 300)
        for count in (1, 1, 1, 2, 5, 13, 40, 150):
            set_threads(rng.choice([1, 2, 5]))
            at = rng.randrange(300 - count)
            assert torch.equal(part(start + at, start + at + count), whole[:, :, at : at + count])
