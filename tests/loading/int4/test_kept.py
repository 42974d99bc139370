"""Rounding to int4 takes minutes, so its result is kept for every kind of model."""

import shutil
import warnings

import numpy as np
import pytest
import torch

import foveal
from foveal import progress
from foveal.errors import FovealError
from foveal.hf.identity import identify
from foveal.hf.packed.modules import OffloadedExperts
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.int4 import calibration
from foveal.loading.opened import open_model
from foveal.loading.prepared.folder import PreparedFolder
from foveal.loading.prepared.manifest import Origin
from foveal.loading.weights import load_plain, make_fast, reuse_rounding

from helpers.models import EXPERTS, NO_GQA

IDS = torch.arange(5, 45)[None]


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_LENGTH", 8)


def round_and_keep(folder):
    name = str(folder)
    origin, tokenizer = Origin.of(name, "int4"), Checkpoint(name).tokenizer()
    return make_fast(load_plain(name, "auto"), "int4", tokenizer, origin=origin), origin


@pytest.mark.parametrize(("family", "changes"), [("gpt2", NO_GQA), ("mixtral", EXPERTS)])
def test_kept_weights_give_the_same_model(save_tiny, family, changes):
    folder = save_tiny(family, **changes)
    first, origin = round_and_keep(folder)
    assert PreparedFolder().find(origin) is None  # The engine cannot run weights alone.
    second = load_plain(str(folder), "auto")
    reuse_rounding(second, PreparedFolder().find_weights(origin), "int4")
    assert torch.equal(second(IDS).logits, first(IDS).logits)
    assert identify(second, 0, None) == identify(first, 0, None)
    is_tied = second.lm_head.packed is second.get_input_embeddings().packed
    assert is_tied == (family == "gpt2")


def test_nothing_is_kept_of_files_that_change_while_they_are_rounded(source):
    with (
        progress.listening(lambda step: step.done and (source / "vocab.txt").touch()),
        pytest.raises(FovealError, match="changed while it was opening"),
    ):
        round_and_keep(source)
    assert not PreparedFolder().entries()


def test_a_full_disk_gives_a_warning_and_a_model(small_folder, monkeypatch):
    full = shutil.disk_usage(small_folder)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.warns(UserWarning, match="each start is slow"):
        model, _ = round_and_keep(small_folder)
    assert model(IDS).logits.isfinite().all()
    assert not PreparedFolder().entries()


@pytest.fixture
def roundings():
    """A list that gains an item each time a model is measured."""
    ends = []
    with progress.listening(
        lambda step: step.name == "Measuring the weights" and step.is_over and ends.append(step)
    ):
        yield ends


@pytest.mark.filterwarnings("ignore:.*runs through transformers")
@pytest.mark.parametrize("family", ["llama", "olmo"])
def test_every_way_to_open_a_model_shares_one_rounding(save_tiny, family, logits, roundings, loads):
    folder = save_tiny(family)
    first = foveal.load(folder, weights="int4", threshold=0)(IDS).logits
    for _ in range(2):
        np.testing.assert_allclose(logits(folder, "int4"), first[0], atol=1e-4)
    assert len(loads) == (2 if family == "llama" else 3)
    assert torch.equal(foveal.load(folder, weights="int4", threshold=0)(IDS).logits, first)
    assert len(roundings) == len(PreparedFolder().entries()) == 1


def test_experts_are_offloaded_while_loading(save_tiny):
    folder = save_tiny("granitemoe")
    early = [foveal.load(folder, weights="int4", experts="25%") for _ in range(2)]
    expected = foveal.load(folder, weights="int4")(IDS).logits
    for model in early:
        assert isinstance(model.model.layers[0].block_sparse_moe.experts, OffloadedExperts)
        assert torch.equal(model(IDS).logits, expected)


def test_damaged_weights_are_rounded_again_with_one_warning(small_folder, roundings):
    foveal.load(small_folder, weights="int4")
    file = PreparedFolder().entries()[0].path / "weights.bin"
    file.chmod(0o600)
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.warns(UserWarning, match="fails its checksum"):
        open_model(str(small_folder), "int4").load(0)
    with warnings.catch_warnings(action="error"):
        open_model(str(small_folder), "int4").load(0)
    assert len(roundings) == 2
