import ctypes
import multiprocessing
import os
import shlex
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import foveal
from foveal.host import memory
from foveal.ops.native import lib

from helpers.emulated import Driver

DEFAULT_KERNEL = lib.kernel()


def pytest_addoption(parser):
    parser.addoption("--driver", type=shlex.split, help="runs tests/native/driver.cpp")
    parser.addoption("--driver-kernel", default="neon", help="its kernel, for the `kernel` fixture")


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A forked child would wait forever for its parent's OpenMP threads, so they are ended first.
    soft_pause = 1
    pause = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    os.register_at_fork(before=lambda: pause(soft_pause))


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
        option = metafunc.config.getoption
        emulated = [f"emulated-{option('driver_kernel')}"]
        names = emulated if option("driver") else lib.available_kernels()
        metafunc.parametrize("kernel", names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Each choice of a kernel runs its self-test, so it is changed only when it has to be."""
    name = DEFAULT_KERNEL
    if "kernel" in item.fixturenames and not item.config.getoption("driver"):
        name = item.callspec.params["kernel"]
    if lib.kernel() != name:
        lib.use_kernel(name)


@pytest.fixture(autouse=True)
def seeded():
    # torch.manual_seed formats a stack trace for each kind of device that is not there.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def untimed_drafts(monkeypatch):
    """Or the number of an answer's passes would depend on how busy the machine is."""
    monkeypatch.setattr("foveal.engine.drafts.Speculation.clock", lambda self: None)


@pytest.fixture(autouse=True)
def nan_in_fresh_memory():
    """torch.empty fills with NaN in this mode, so reading or returning unwritten memory shows."""
    torch.set_deterministic_debug_mode("error")  # use_deterministic_algorithms imports Inductor.
    with pytest.MonkeyPatch.context() as patch:  # Its own, which a test's `undo` leaves alone.
        patch.setattr(memory, "_from_heap", lambda size: np.full(size, 0xFF, np.uint8))
        yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """Apart from the other temporary folders, which pytest lists whenever it makes one."""
    return tmp_path_factory.mktemp("stores")


@pytest.fixture(autouse=True)
def store(stores, monkeypatch):
    """Each test's own prefix store, so that none touches the user's."""
    root = Path(tempfile.mkdtemp(dir=stores))
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(root))
    monkeypatch.delenv("FOVEAL_CACHE_SIZE", raising=False)
    monkeypatch.setenv("FOVEAL_CONFIG_DIR", str(root.with_name(f"{root.name}-config")))
    monkeypatch.delenv("FOVEAL_MODEL", raising=False)
    monkeypatch.setenv("FOVEAL_EMBEDDER", "none")  # The default would be downloaded.
    return root / "prefixes-v1"


@pytest.fixture(scope="session")
def driver(pytestconfig):
    """The --driver program, if there is one."""
    if command := pytestconfig.getoption("driver"):
        with closing(Driver(command, pytestconfig.getoption("driver_kernel"))) as running:
            yield running
    else:
        yield None


@pytest.fixture
def kernel(request, driver):
    """Each kernel that this CPU has, or else the emulated one."""
    with pytest.MonkeyPatch.context() as patch:
        if driver:
            driver.install(patch)
        else:
            assert lib.kernel() == request.param
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def forking(monkeypatch, set_threads):
    """Makes multiprocessing fork, which spares each child the seconds of importing torch."""
    set_threads(1)
    fork = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: fork)


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    from helpers.models import SMOL

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def save_tiny(tmp_path_factory):
    """Saves a tiny model with a tokenizer, by default a small one, and returns their folder."""
    from helpers.models import tiny
    from helpers.words import small_bpe

    small = small_bpe()

    def save_tiny(family="llama", tokenizer=small, **changes):
        path = tmp_path_factory.mktemp("model")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            tiny(family, vocab_size=len(tokenizer), **changes).save_pretrained(path)
        tokenizer.save_pretrained(path)
        return path

    return save_tiny


@pytest.fixture(scope="session")
def folder(save_tiny, tokenizer):
    """A tiny model with a real tokenizer and a window of 1,200 tokens."""
    return save_tiny(tokenizer=tokenizer, max_position_embeddings=1200)


@pytest.fixture(scope="session")
def small_folder(save_tiny):
    """Quicker than `folder`, by its small vocabulary, and with a window of 8,192 tokens."""
    return save_tiny()


@pytest.fixture(scope="session")
def save_encoder(tmp_path_factory, small_folder):
    """Saves a tiny model of a transformers class, such as BertForMaskedLM, with a tokenizer."""
    from transformers import AutoTokenizer

    def save_encoder(kind, **changes):
        path = tmp_path_factory.mktemp("encoder")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        sizes |= {"num_hidden_layers": 3, "vocab_size": 1024, "initializer_range": 0.15}
        kind(kind.config_class(**sizes | changes)).save_pretrained(path)
        AutoTokenizer.from_pretrained(small_folder).save_pretrained(path)
        return path

    return save_encoder


@pytest.fixture
def reload(tmp_path):
    """Saves a model and opens it with foveal.load, by default with nothing approximated."""

    def reload(model, **options):
        model.save_pretrained(tmp_path / "model")
        exact = {"weights": "float32", "threshold": 0, "cache_dtype": torch.float32}
        return foveal.load(tmp_path / "model", **exact | options)

    return reload
