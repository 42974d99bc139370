"""The time left in reading every part, under a simulated clock."""

import time

import pytest

import foveal
from foveal import progress
from foveal.cli.eta import Clock
from foveal.models.native import NativeModel

from helpers.sessions import ask, filed


@pytest.mark.parametrize(("writing", "stored"), [(2, False), (40, False), (10, True)])
def test_the_estimate_holds_from_the_first_note_on(small_folder, monkeypatch, writing, stored):
    """`writing` is a token's cost, in tokens read."""
    now, forward, clock, estimates = [0.0], NativeModel.forward, Clock(0), []

    def timed(self, spans):
        now[0] += sum(writing if len(span.tokens) == 1 else len(span.tokens) for span in spans)
        return forward(self, spans)

    def watch(step):
        if step.name == "Reading every part":
            clock.record(step, now[0])
            if step.remark not in ("", "part 1 of 5"):
                estimates.append((now[0], clock.remaining(step, now[0])))

    monkeypatch.setattr(NativeModel, "forward", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    options = {"weights": "float32", "read": "parts", "passage_tokens": 500, "draft": None}
    # Short parts come last, which have as long a note for less reading.
    documents = [filed(f"{n}.txt", n, size) for n, size in enumerate([1100] * 2 + [850] * 3)]
    session = foveal.Session(small_folder, documents, **options)
    if stored:
        ask(session, "Why?")
    with progress.listening(watch):
        assert ask(session, "How?").read.parts == 5
    end = estimates[-1][0]
    ratios = [left / (end - at) for at, left in estimates if at < end]
    assert len(ratios) > 8
    assert 0.8 < min(ratios) <= max(ratios) < 1.2
