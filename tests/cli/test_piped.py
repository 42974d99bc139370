"""Standard input is read unasked only if it is the command's own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import foveal.cli.piped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell")

# The module alone, since importing the command line in every case would take seconds.
PROBE = f"""
import runpy, sys
sys.modules["foveal"] = package = type(sys)("foveal")
package.__path__ = [{str(Path(foveal.__file__).parent)!r}]
is_own = runpy.run_path({foveal.cli.piped.__file__!r})["has_own_input"]()
print(sys.stdin.read().split() if is_own else None)
"""
COMMAND = [sys.executable, "-S", "-c", PROBE]


@pytest.mark.parametrize(
    ("script", "lines", "warns"),
    [
        ('(sleep 0.3; cat lines) | "$@"', ["['a', 'b']"], False),
        ('"$@" < lines', ["['a', 'b']"], False),
        ('true | "$@"', ["None"], False),
        ('"$@" < /dev/null', ["None"], False),
        ('while read x; do "$@"; done < lines', ["None", "None"], True),
        ('cat lines | while read x; do "$@"; done', ["None", "None"], True),
    ],
)
def test_in_a_script(tmp_path, script, lines, warns):
    (tmp_path / "lines").write_text("a\nb\n")
    command = ["bash", "-c", f"{script}; exit", "bash", *COMMAND]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout.splitlines() == lines
    assert ("give - as the file" in result.stderr) == warns


def test_a_parent_that_writes_is_heard_and_an_idle_one_is_not_waited_for():
    assert subprocess.check_output(COMMAND, input=b"a b") == b"['a', 'b']\n"
    idle, other_end = os.pipe()
    with os.fdopen(idle) as pipe, os.fdopen(other_end, "w"):
        result = subprocess.run(COMMAND, stdin=pipe, capture_output=True, timeout=60)
    assert result.stdout == b"None\n"
    assert b"give - as the file" in result.stderr


def test_text_on_a_socket_is_not_left_unread_in_silence():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"a b")
        result = subprocess.run(COMMAND, stdin=theirs, capture_output=True, timeout=60)
    assert (result.stdout, b"give - as the file" in result.stderr) == (b"None\n", True)
