"""A batch's forecast, on the real scheduler under a simulated clock."""

import time
from pathlib import Path

import pytest

from foveal.models.native import NativeModel
from foveal.tools.batch import worker
from foveal.tools.batch.costs import Costs
from foveal.tools.batch.forecast import Forecast, Work
from foveal.tools.batch.inputs import Inputs
from foveal.tools.batch.jobs import Settings, grouped, read_jobs
from foveal.tools.batch.tasks import Task

from helpers.batches import write_lines
from helpers.sessions import filed

SHORT = [(200, 1, None)] * 10 + [(1500, 4, None)] * 2
LONG = [(9000, 2, None), (4000, 1, None), (12_000, 2, "passages"), (2000, 1, "parts")]


def simulate(folder, monkeypatch, documents, stored=0):
    """Returns each forecast's share of the time gone, and its ratio to the truth."""
    now, forward, forecasts = [0.0], NativeModel.forward, []

    def timed(self, spans):
        """A machine whose costs are in other proportions than the forecast expects."""
        for span in spans:
            depth = len(span.cache) / 3000
            now[0] += (
                0.02 + 0.06 * depth if span.num_logits else len(span.tokens) * 0.01 * (1 + depth)
            )
        now[0] += 0.2
        return forward(self, spans)

    monkeypatch.setattr(NativeModel, "forward", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(worker, "doubling_depth", lambda model: 4000)
    lines = [
        {"text": filed("", at, size).text, "question": f"Why {n}?", "read": read}
        | {"max_new_tokens": 8 + 12 * ((at + n) % 3)}
        for at, (size, questions, read) in enumerate(documents)
        for n in range(questions)
    ]
    write_lines("jobs.jsonl", lines)
    settings = Settings(str(folder), "float32", 0.01, passage_tokens=500)
    inputs = Inputs(str(folder), Path("jobs.jsonl"), Path("out"))
    digests = inputs.model_digest(), inputs.documents_digest(())
    tasks = [Task(group, *digests) for group in grouped(read_jobs(Path("jobs.jsonl"), settings))]
    answerer = worker.Worker(settings, inputs, cache=stored > 0)
    list(answerer.answer(tasks[len(tasks) - stored :]))
    start = now[0]
    outcomes = list(answerer.answer(tasks, lambda seconds: forecasts.append((now[0], seconds))))
    assert [outcome for _, outcome in outcomes if "error" in outcome] == []
    total = now[0] - start
    return [((at - start) / total, x / (now[0] - at)) for at, x in forecasts if at < now[0]]


@pytest.mark.parametrize(
    ("documents", "stored"),
    [(SHORT + LONG, 0), (LONG + SHORT, 0), (SHORT + LONG[:2], 2)],
    ids=["long last", "long first", "long ones stored"],
)
def test_the_forecast_holds_from_a_tenth_of_the_time_on(
    small_folder, tmp_path, monkeypatch, documents, stored
):
    monkeypatch.chdir(tmp_path)
    found = simulate(small_folder, monkeypatch, documents, stored)
    ratios = [ratio for share, ratio in found if 0.1 <= share <= 0.85]
    assert len(ratios) > 20
    assert 0.6 < min(ratios) <= max(ratios) < 4 / 3
    # Until some answers have been seen, their length is a guess. This model's never end.
    assert min(ratio for share, ratio in found if 0.25 <= share <= 0.85) > 2 / 3


def test_jobs_that_are_not_sized_count_as_those_that_are():
    forecast = Forecast(map(str, range(10)), Costs(depth=10**9))
    forecast.begin("0", Work(0, 1001, 0), setup_seconds=1)
    forecast.report("0", 0)
    forecast.report("0", 1000)
    forecast.record(5, {})
    assert forecast.seconds_left() is None
    forecast.expect("1", [Work(0, 1001, 0)])
    forecast.expect("2", [Work(1000, 4001, 0)])
    assert forecast.seconds_left() == pytest.approx(9 * (10 + 1), rel=0.05)


def test_requests_that_began_before_they_were_sized_share_their_passes():
    keys = [*map(str, range(6))]
    forecast = Forecast(keys, Costs(depth=10**9))
    for key in keys:
        forecast.begin(key, Work(9, 10, 50), setup_seconds=0)
    for written in range(1, 31):
        forecast.record(1, dict.fromkeys(keys, written))
    assert 20 * 2 / 3 < forecast.seconds_left() < 20 * 5 / 3  # Alone, each would take 10 s.
