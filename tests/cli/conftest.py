import sys
import warnings
from types import SimpleNamespace

import pytest

from foveal.cli import main

from helpers.models import tiny


@pytest.fixture
def run(capfd, monkeypatch, tmp_path, set_threads):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["foveal", *map(str, arguments)])
        capfd.readouterr()
        with warnings.catch_warnings():
            code = main()
        out, err = capfd.readouterr()
        lines = [line for line in err.splitlines() if line and "Loading weights" not in line]
        return SimpleNamespace(code=code, out=out, err=lines)

    return run


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """A tiny model with a real tokenizer and a window of 1,200 tokens."""
    path = tmp_path_factory.mktemp("model")
    tiny(vocab_size=len(tokenizer), max_position_embeddings=1200).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path
