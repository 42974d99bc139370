import io
import json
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


@pytest.fixture(autouse=True)
def chats(tmp_path_factory, monkeypatch):
    """Each test's own folder of saved chats, so that none touches the user's."""
    root = tmp_path_factory.mktemp("data") / "foveal"
    monkeypatch.setenv("FOVEAL_DATA_DIR", str(root))
    return root / "chats"


@pytest.fixture
def talk(run, monkeypatch, small_folder):
    """Pipes lines, parted by |, into `foveal chat`. A new chat gets a tiny model."""

    def talk(lines, *arguments):
        stdin = io.TextIOWrapper(io.BytesIO(lines.replace("|", "\n").encode()))
        monkeypatch.setattr(sys, "stdin", stdin)
        is_new = not {"-c", "-r"} & set(arguments)
        new = ["-m", small_folder, "--max-new-tokens", 3] if is_new else []
        result = run("chat", *new, *arguments, "--json", "--threads", 1)
        result.answers = [json.loads(line) for line in result.out.splitlines()]
        result.errors = [line for line in result.err if line.startswith("error")]
        result.warnings = [line for line in result.err if line.startswith("warning")]
        return result

    return talk
