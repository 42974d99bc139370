import pytest
import torch

import foveal
from foveal.ops.native import lib


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def nan_in_fresh_memory():
    """torch.empty fills with NaN in this mode, so reading or returning unwritten memory shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=lib.available_kernels())
def kernel(request):
    before = lib.kernel()
    lib.use_kernel(request.param)
    yield request.param
    lib.use_kernel(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    from helpers.models import SMOL

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def reload(tmp_path):
    """Saves a model and opens it with foveal.load, by default with nothing approximated."""

    def reload(model, **options):
        model.save_pretrained(tmp_path / "model")
        exact = {"weights": "float32", "threshold": 0, "cache_dtype": torch.float32}
        return foveal.load(tmp_path / "model", **exact | options)

    return reload
