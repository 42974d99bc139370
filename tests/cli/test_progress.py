"""What the steps look like on a terminal and in a log, by a clock that the tests set."""

import sys
import threading
from types import SimpleNamespace

import pytest

from foveal.cli import progress
from foveal.cli.console import note
from foveal.progress import BYTES, Step

from helpers.terminal import Terminal


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setenv("TERM", "xterm")
    return clock


def test_a_terminal_gets_one_line_that_gives_way(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.showing():
        with Step("Quick", 2) as step:
            step.advance()
        assert not terminal.written
        with Step("Outer"), Step("Copying", 4 * 10**9, BYTES) as step:
            clock.now = 10
            step.update(10**9)
            assert terminal.rows() == ["Copying [#####---------------] 1.0 GB/4.0 GB, 0:00:30 left"]
            note("warning")
            clock.now = 14
            with Step("Reading", 9, "tokens"):
                assert terminal.rows()[1].endswith(" 0:00:26 left | Reading 0/9 tokens")
        assert terminal.rows() == ["warning", ""]


def test_a_long_or_hostile_name_stays_on_its_line(clock, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.showing(), Step("\x1b[2J\n" + "x" * 200, 4, "jobs", seconds_left=61) as step:
        clock.now = 1
        step.advance()
        assert terminal.rows() == [f"?[2J?{'x' * 35}... [##--------] 1/4 jobs, 0:01:01 left"]


def test_a_step_that_reports_nothing_is_still_shown(monkeypatch):
    lines, drawn = [], threading.Event()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_draw", lambda line: (lines.append(line), drawn.set()))
    with progress.showing(), Step("Importing"):
        assert drawn.wait(60)
    assert lines[0].startswith("Importing: 0:00:")


def test_a_log_gets_a_plain_line_each_half_minute(clock, capsys):
    with progress.showing(), Step("Reading", 100, "tokens") as step:
        for clock.now in range(1, 70):
            step.advance()
    assert capsys.readouterr().err == (
        "Reading: 30/100 tokens, 0:01:10 left\nReading: 60/100 tokens, 0:00:40 left\n"
    )
