import shutil

import numpy as np
import pytest

from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.loading.prepared import weights_file
from foveal.models.base import Span

IDS = list(range(5, 45))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a tiny model's weights.bin has many blocks and every part, as a real one does."""
    monkeypatch.setattr(weights_file, "_BLOCK_BYTES", 4096)


@pytest.fixture
def source(small_folder, tmp_path):
    """A model that the test may change."""
    return shutil.copytree(small_folder, tmp_path / "source")


@pytest.fixture
def prepared(store):
    """The folder of prepared models."""
    return store.parent / "models-v3"


@pytest.fixture
def loads(monkeypatch):
    """A list that gains a name each time transformers loads weights."""
    names, load = [], Checkpoint.model

    def counted(self, *args, **kwargs):
        names.append(self.name)
        return load(self, *args, **kwargs)

    monkeypatch.setattr(Checkpoint, "model", counted)
    return names


@pytest.fixture
def logits():
    """Runs a `Model`, or opens one by its name, and returns its logits for a fixed text."""

    def logits(model, weights="rot8"):
        if not hasattr(model, "forward"):
            model, _ = open_model(str(model), weights).load(0)
        return np.array(model.forward([Span(IDS, model.new_cache(), len(IDS))]))

    return logits
