import sys
import warnings
from types import SimpleNamespace

import pytest

from foveal.cli import main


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
        bars = ("Loading weights", "Writing model shards")  # Imported too early to be turned off.
        lines = [line for line in err.splitlines() if line and not any(x in line for x in bars)]
        return SimpleNamespace(code=code, out=out, err=lines)

    return run
