"""What every command shows: the bar of a first run, and a lack of memory."""

import errno
import mmap
import sys
from pathlib import Path

import pytest
import torch

from foveal.cli import progress
from foveal.engine.engine import Engine


@pytest.fixture
def ask(run, small_folder):
    Path("a.txt").write_text("Once upon a time.")
    return lambda: run("ask", "a.txt", "-q", "Why?", "--model", small_folder, "--max-new-tokens", 1)


def test_only_the_first_run_shows_a_bar(ask, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DRAW_SECONDS", 0)
    first, later = "".join(ask().err), "".join(ask().err)
    assert "Rounding the weights" in first
    assert "Saving the weights" in first
    assert "the weights" not in later


@pytest.mark.parametrize(
    "allocate", [bytearray, lambda size: mmap.mmap(-1, size), lambda size: torch.empty(size // 4)]
)
def test_a_lack_of_memory_gets_one_line(ask, monkeypatch, allocate):
    monkeypatch.setattr(Engine, "step", lambda self: allocate(1 << 60))
    result = ask()
    assert (result.code, len(result.err)) == (1, 1)
    assert "--memory" in result.err[0]


@pytest.mark.parametrize("kind", [RuntimeError, OSError])
def test_other_failures_keep_their_traceback(ask, monkeypatch, kind):
    def fail(self):
        raise kind(errno.EIO, "a bug")

    monkeypatch.setattr(Engine, "step", fail)
    with pytest.raises(kind, match="a bug"):
        ask()
