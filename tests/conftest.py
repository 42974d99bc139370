import pytest
import torch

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
