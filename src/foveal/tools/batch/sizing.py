"""Looks ahead at the work that jobs will need, in a small share of a run's time."""

import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from foveal.session.prompter import Plan
from foveal.session.question import Question
from foveal.session.reader import Reader
from foveal.session.survey import note_tokens
from foveal.tools.batch.flight import most_together
from foveal.tools.batch.forecast import Forecast, Work, company_among
from foveal.tools.batch.jobs import Context, Job, Settings
from foveal.tools.batch.tasks import Task

_SHARE = 0.1  # Of the time.
_REPORT_SECONDS = 0.5


class Lookout:
    """Call it between steps. It sizes tasks in a random order, so any first few are a fair sample.

    open_reader: reads a context's documents, which a job will do again
    on_forecast: gets the seconds that are left; with None, nothing is sized
    """

    def __init__(
        self,
        forecast: Forecast,
        tasks: Sequence[Task],
        settings: Settings,
        most_jobs: int,
        open_reader: Callable[[Context], Reader],
        on_forecast: Callable[[float], None] | None,
    ) -> None:
        self._forecast, self._settings, self._most_jobs = forecast, settings, most_jobs
        self._open_reader, self._on_forecast = open_reader, on_forecast
        self._sizing = self._size(random.Random(0).sample(tasks, len(tasks)))
        self._began = self._reported = time.perf_counter()
        self._spent = 0.0

    def __call__(self) -> None:
        start = time.perf_counter()
        allowed = _SHARE * (start - self._began) - self._spent
        if self._on_forecast is None or allowed <= 0 or start - self._reported < _REPORT_SECONDS:
            return
        with warnings.catch_warnings(action="ignore"):  # Each job gives its own.
            while time.perf_counter() - start < allowed and next(self._sizing, False):
                pass
        if (seconds := self._forecast.seconds_left()) is not None:
            self._on_forecast(seconds)
        self._reported = time.perf_counter()
        self._spent += self._reported - start

    def _size(self, tasks: Sequence[Task]) -> Iterator[bool]:
        """Yields after each job. Any fault is left for the job to report."""
        for task in tasks:
            context, sized = task.jobs[0].reading, 0
            if not any(job.key in self._forecast.unsized for job in task.jobs):
                continue
            with suppress(Exception):
                # Looking into a pipe would empty it.
                if all(Path(path).is_file() or Path(path).is_dir() for path in context.paths):
                    for job, works in self._works(task.jobs, self._open_reader(context)):
                        self._forecast.expect(job.key, works)
                        sized += 1
                        yield True
            for job in task.jobs[sized:]:
                self._forecast.expect(job.key, [])
            yield True

    def _works(self, jobs: Sequence[Job], reader: Reader) -> Iterator[tuple[Job, list[Work]]]:
        shared: int | None = None  # The tokens that the prompts of all documents begin with.
        are_parts_stored = False
        for job in jobs:
            question = job.asked(self._settings)
            own, limit = reader.prompter.length(question), job.max_new_tokens
            mode = reader.mode(question)
            if mode == "passages":
                tokens = own + min(reader.budget(question), reader.estimated_tokens)
                yield job, [Work(0, tokens, limit, self._company(tokens, 1))]
            elif mode == "parts" and reader.estimated_tokens > reader.budget(question):
                yield job, _survey_works(reader, question, own, are_parts_stored)
                are_parts_stored = bool(reader.model.cache)
            elif shared is None:
                plan = reader.plan(replace(question, read="whole"))
                assert isinstance(plan, Plan)
                ids = plan.prompt.encoded.ids
                shared, stored = len(ids) - own, reader.model.engine.pool.stored_tokens(ids)
                yield job, [Work(stored, len(ids), limit, self._company(len(ids), len(jobs)))]
            else:
                tokens, asked = shared + own, reader.prompter.count(job.question)
                yield job, [Work(tokens - asked, tokens, limit, self._company(tokens, len(jobs)))]

    def _company(self, tokens: int, sharing: int) -> float:
        """Jobs that share their documents start to write together. Others overlap by chance."""
        by_chance = company_among(min(most_together(tokens), self._most_jobs))
        return max(min(sharing, self._most_jobs), by_chance)


def _survey_works(reader: Reader, question: Question, own: int, is_stored: bool) -> list[Work]:
    size, total = reader.budget(question), reader.estimated_tokens
    count, note = math.ceil(total / (0.85 * size)), note_tokens(size)
    part = Work(total // count if is_stored else 0, total // count + own, note)
    notes = count * note * 3 // 4
    merges = [Work(0, size, note)] * (notes // (size - note) if notes > size else 0)
    return [*[part] * count, *merges, Work(0, own + min(notes, size), question.max_new_tokens)]
