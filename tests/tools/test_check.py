import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foveal.documents.document import Document
from foveal.engine.sampling import GenerationSettings
from foveal.hf.engine.model import TransformersModel
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.loading.opened import open_model
from foveal.tools.check.needles import Needle, is_found, plant
from foveal.tools.check.run import drift
from foveal.tools.harness import Harness

from helpers.engines import NUMBERS
from helpers.models import LONGROPE, SMOL, assert_same, tiny, tokens
from helpers.text import prose


def test_drift_of_known_distributions():
    theirs = torch.tensor([[0.8, 0.2, 0.0]] * 100).log()
    ours = theirs.clone()
    ours[:2] = torch.tensor([0.4, 0.6, 0.0]).log() + 5
    kl = 0.8 * math.log(2) + 0.2 * math.log(1 / 3)
    result = drift(ours, theirs)
    assert (result.mean_kl, result.p99_kl) == pytest.approx((kl / 50, kl), rel=1e-5)
    assert result.top1_agreement == 0.98


@pytest.mark.pretrained
def test_needles_lie_at_their_depths(tokenizer):
    shared, needles = plant(wrap_tokenizer(tokenizer), Document("a.txt", prose(30_000)))
    text = tokenizer.decode(shared)
    for needle in needles:
        assert text.index(f" is {needle.code}.") / len(text) == pytest.approx(
            needle.depth, abs=0.02
        )
        assert needle.prompt[: len(shared)] == shared


@pytest.mark.pretrained
def test_a_real_model_finds_needles_and_keeps_the_text_cached():
    opened = open_model(SMOL, "rot8")
    harness = Harness(opened, *opened.load(0.01))
    shared, needles = plant(opened.tokenizer, Document("a.txt", prose(2500)))
    assert any(is_found(harness, needle) for needle in needles)
    assert not is_found(harness, Needle(0.1, "0000", needles[0].prompt))
    assert harness.prefill(shared) == len(shared)


@pytest.mark.filterwarnings("ignore:transformers continues")
@pytest.mark.parametrize(
    ("family", "changes", "length"),
    [
        ("mamba", {"intermediate_size": ...}, 540),
        ("phi3", LONGROPE, 1100),
        ("gemma3_text", {}, 540),
    ],
)
def test_the_baseline_in_chunks_equals_one_pass(family, changes, length):
    model, ids = tiny(family, **changes), tokens(length)
    opened = SimpleNamespace(tokenizer=NUMBERS, num_layers=2, context_length=None)
    harness = Harness(opened, TransformersModel(model), GenerationSettings())
    starts, chunks = zip(*harness.logits(ids[0].tolist()), strict=True)
    assert len(starts) > 1
    expected = model(ids).logits[0]
    assert_same(torch.from_numpy(np.concatenate(chunks)), expected)
    assert harness.answer(ids[0].tolist(), 1) == f"{expected[-1].argmax()} "
