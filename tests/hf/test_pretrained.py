import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import foveal

from helpers.models import SMOL, divergence
from helpers.text import prose

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def dense():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def test_real_logits_barely_move(dense, tokenizer):
    ids = tokenizer(prose(9000), return_tensors="pt").input_ids[:, :1200]
    model = foveal.enable(copy.deepcopy(dense))
    logits, expected = (m(ids, logits_to_keep=256).logits for m in (model, dense))
    assert 0 < divergence(logits, expected) < 1e-4
    assert foveal.status(model).exact_fraction < 0.3
    fast = foveal.load(SMOL)
    assert foveal.status(fast).unfused_reason is None
    assert 0 < divergence(fast(ids, logits_to_keep=256).logits, expected) < 0.01


def test_pipeline_uses_the_index(dense, tokenizer):
    model = foveal.enable(copy.deepcopy(dense))
    options = {"max_new_tokens": 6, "do_sample": False, "return_full_text": False}
    ours, theirs = (
        pipeline("text-generation", model=m, tokenizer=tokenizer)(prose(3000), **options)
        for m in (model, dense)
    )
    assert ours == theirs
    assert foveal.status(model).exact_fraction < 1
