"""Compares the time that `foveal batch` says is left with the truth, on a run of mixed jobs."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from common import SMOL

from foveal.engine.sample import reference_text
from foveal.host.threads import set_threads
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.batch.inputs import Inputs
from foveal.tools.batch.jobs import Settings, grouped, read_jobs
from foveal.tools.batch.tasks import Task
from foveal.tools.batch.worker import Worker

QUESTIONS = ["What is this about?", "Name one rule in it.", "Summarise it.", "Is there an example?"]
# Characters, and questions about them. The short ones come first, which misleads a count of jobs.
DOCUMENTS = [*[(400, 1)] * 12, *[(3000, 4)] * 4, (60_000, 2), (14_000, 1), (24_000, 3)]


def write_jobs(folder: Path, scale: float) -> Path:
    chance, lines = random.Random(0), []
    for number, (characters, questions) in enumerate(DOCUMENTS):
        start = chance.randrange(100_000)
        text = reference_text()[start : start + int(scale * characters)]
        (folder / f"{number}.txt").write_text(text, encoding="utf-8")
        for question in QUESTIONS[:questions]:
            limit = chance.choice([16, 48, 128])
            job = {"document": f"{number}.txt", "question": question, "max_new_tokens": limit}
            lines.append(json.dumps(job))
    (folder / "jobs.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return folder / "jobs.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--scale", type=float, default=1, help="of the documents' lengths")
    parser.add_argument("--reverse", action="store_true", help="put the long documents first")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)
    with tempfile.TemporaryDirectory() as name:
        file = write_jobs(Path(name), args.scale)
        settings = Settings(args.model, DEFAULT_WEIGHTS, DEFAULT_THRESHOLD)
        jobs, inputs = read_jobs(file, settings), Inputs(args.model, file, Path(name, "out"))
        worker, groups = Worker(settings, inputs, cache=False), grouped(jobs)
        tasks = [
            Task(group, inputs.model_digest(), inputs.documents_digest(group[0].reading.paths))
            for group in (groups[::-1] if args.reverse else groups)
        ]
        forecasts, ends, start = [], [], time.perf_counter()
        for _, outcome in worker.answer(
            tasks, lambda x: forecasts.append((time.perf_counter(), x))
        ):
            assert "answer" in outcome, outcome
            ends.append(time.perf_counter())
    total = ends[-1] - start
    print(f"{len(jobs)} jobs in {total:.1f} s\n| Time gone | Left | Forecast | By counting jobs |")
    for tenth in range(1, 10):
        at, forecast = min(forecasts, key=lambda x: abs(x[0] - start - total * tenth / 10))
        done = sum(end <= at for end in ends)
        counting = f"{(at - start) * (len(jobs) - done) / done:.1f}" if done else "none"
        print(f"| {(at - start) / total:.0%} | {ends[-1] - at:.1f} | {forecast:.1f} | {counting} |")


if __name__ == "__main__":
    main()
