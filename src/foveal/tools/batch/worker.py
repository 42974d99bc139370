"""Answering jobs with one model, in this process."""

import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import cast

from foveal.documents.document import Document
from foveal.documents.sources import Source
from foveal.errors import FovealError
from foveal.models.native import NativeModel
from foveal.session.answer import Answer, Prompt
from foveal.session.corpus import Corpus
from foveal.session.model import SharedModel
from foveal.session.prompter import Prompter
from foveal.session.reader import Reader
from foveal.session.survey import Survey
from foveal.settings import WeightChoice
from foveal.tools.batch.costs import Costs, doubling_depth
from foveal.tools.batch.flight import Ended, Flight
from foveal.tools.batch.forecast import Forecast
from foveal.tools.batch.inputs import Inputs
from foveal.tools.batch.jobs import Context, Job, Settings
from foveal.tools.batch.sizing import Lookout
from foveal.tools.batch.tasks import CHANGED, Outcome, Task

_JOBS_AT_ONCE = 8


class Worker:
    def __init__(self, settings: Settings, inputs: Inputs, cache: bool) -> None:
        self._settings, self._inputs = settings, inputs
        usual = settings.for_session(Context())
        self._model = SharedModel(
            settings.model,
            weights=cast(WeightChoice, settings.weights),
            threshold=settings.threshold,
            cache=cache,
            memory=settings.memory,
        )
        # A mistake in the options, or a model that cannot load, is the run's error and no job's.
        Prompter(self._model, usual, has_documents=False)
        model = self._model.engine.model
        # A budget is for one cache, and transformers' modules gain nothing from company.
        is_batched = settings.memory is None and isinstance(model, NativeModel)
        self._most_jobs = _JOBS_AT_ONCE if is_batched else 1
        self._model_digest = inputs.model_digest()

    def answer(
        self, tasks: Sequence[Task], on_forecast: Callable[[float], None] | None = None
    ) -> Generator[tuple[str, Outcome], None, None]:
        """Yields the key and outcome of each job as it ends. Several are answered at once.

        on_forecast: is told now and then how many seconds are left
        """
        costs, most = Costs(doubling_depth(self._model.engine.model)), self._most_jobs
        forecast = Forecast((job.key for task in tasks for job in task.jobs), costs)
        lookout = Lookout(forecast, tasks, self._settings, most, self._reader, on_forecast)
        with closing(Flight(self._model.engine, most, forecast, lookout)) as flight:
            for key, result in self._fly(tasks, flight):
                forecast.finish(key)
                yield key, _outcome(result)

    def _fly(self, tasks: Iterable[Task], flight: Flight) -> Ended:
        for task in tasks:
            try:
                reader = self._checked_reader(task)
            except Exception as error:
                yield from ((job.key, error) for job in task.jobs)
                continue
            for job in task.jobs:
                yield from self._start(job, reader, flight)
        yield from flight.land()

    def _start(self, job: Job, reader: Reader, flight: Flight) -> Ended:
        def take_note(prompt: Prompt, _: Callable[[int, int], None]) -> Answer:
            request = reader.prompter.request(prompt)
            [(_key, note)] = *flight.add(job.key, prompt, request), *flight.land()
            if isinstance(note, Exception):
                raise note
            return note

        try:
            plan = reader.plan(job.asked(self._settings))
            if isinstance(plan, Survey):
                yield from flight.land()  # Or a kill would lose what ends during the notes.
                plan = plan.carry_out(take_note)
            request = reader.prompter.request(plan.prompt)
        except Exception as error:
            yield job.key, error
        else:
            yield from flight.add(job.key, plan.prompt, request)

    def _checked_reader(self, task: Task) -> Reader:
        context = task.jobs[0].reading
        if own := next(filter(self._inputs.is_output, context.paths), None):
            raise FovealError(f"{own} is this run's own output; ask about a copy")
        reader = self._reader(context)
        # The task's digests were taken before the reading, so equal ones mean no change during it.
        found = self._model_digest, self._inputs.documents_digest(context.paths, context.exclude)
        if found != (task.model_digest, task.documents_digest):
            raise FovealError(CHANGED)
        return reader

    def _reader(self, context: Context) -> Reader:
        inline = [] if context.text is None else [Document("text", context.text)]
        sources: list[Source] = [*context.paths, *inline]
        settings = self._settings.for_session(context)
        corpus = Corpus(sources, settings, self._model.cache, leave_out=self._leave_out)
        return Reader(self._model, corpus, settings)

    def _leave_out(self, path: Path) -> bool:
        if left_out := self._inputs.leave_out(path):
            warnings.warn(f"skipped {path}: a batch's jobs, results or log", stacklevel=1)
        return left_out


def _outcome(result: Answer | Exception) -> Outcome:
    """Whatever went wrong, the other jobs go on; a resumed run would only stop here again."""
    if isinstance(result, Exception):
        return {"error": str(result) if isinstance(result, FovealError) else repr(result)}
    return {
        "answer": result.text,
        **({"reasoning": result.reasoning} if result.reasoning else {}),
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "new_tokens": result.new_tokens,
        "sources": [source.as_json() for source in result.sources],
        **({"read": result.read.as_json()} if result.read else {}),
    }
