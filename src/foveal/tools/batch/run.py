"""One run of a batch: which stored answers still hold, and which jobs are left to answer."""

import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cache

from foveal.errors import FovealError
from foveal.formats import RESULTS
from foveal.tools.batch import version1
from foveal.tools.batch.inputs import Inputs
from foveal.tools.batch.jobs import Job, Settings, digest, grouped
from foveal.tools.batch.results import ResultsFile, Row
from foveal.tools.batch.tasks import CHANGED, Outcome, Task

Answerer = Callable[[Sequence[Task]], Generator[tuple[str, Outcome], None, None]]
_PASSES = 2  # A document that never stops changing must not keep the run from ending.
_OWN_FIELDS = ("job", "line", "id", "version", "columns")


class Run:
    """One run over a file of jobs. Creating it resumes from the answers in the output.

    Stored errors are dropped, so that their jobs are tried again. Stale answers are set aside.
    """

    def __init__(
        self, jobs: Sequence[Job], settings: Settings, inputs: Inputs, file: ResultsFile
    ) -> None:
        self._jobs = {job.key: job for job in jobs}
        self._settings, self._inputs, self._file = settings, inputs, file
        self.outcomes: dict[str, Outcome] = {}
        self.stale = 0  # How many answers this run has set aside.
        self._forget_digests()
        self._resume()
        self.resumed = set(self.outcomes)

    def answer(self, answerer: Answerer, on_progress: Callable[[int], None]) -> None:
        """Gives every job an outcome, and answers again those whose inputs change meanwhile."""
        for _ in range(_PASSES):
            pending = [job for key, job in self._jobs.items() if key not in self.outcomes]
            for job in pending:
                if job.error:
                    self._add(job, {"error": job.error})
            if not (groups := grouped(job for job in pending if not job.error)):
                break
            tasks = [Task(g, self._model(), self._documents(g[0])) for g in groups]
            with closing(answerer(tasks)) as outcomes:
                for key, outcome in outcomes:
                    self._add(self._jobs[key], outcome)
                    on_progress(len(self.outcomes))
            self._drop_changed()
        self.outcomes = {key: self.outcomes.get(key, {"error": CHANGED}) for key in self._jobs}
        self._rewrite()

    def _forget_digests(self) -> None:
        """Clears the cached digests, so that each input is hashed again when it is next needed."""
        self._model = cache(self._inputs.model_digest)
        self._files = cache(self._inputs.documents_digest)

    def _documents(self, job: Job) -> str:
        return self._files(job.reading.paths, job.reading.exclude)

    def _digest(self, job: Job) -> str:
        return digest([self._model(), self._documents(job)])

    def _stamp(self, job: Job, outcome: Outcome, limit: int | None) -> str:
        """An answer's `inputs`: a digest of what it depends on, apart from the job's key."""
        reason = outcome["finish_reason"]
        if reason == "stop":
            return self._digest(job)
        # With no limit of its own, an answer may have been cut by the memory budget.
        memory = self._settings.memory if reason == "length" and limit is None else None
        return digest([self._digest(job), limit, memory])

    def _is_valid(self, job: Job, outcome: Outcome) -> bool:
        """Whether answering the job now would give this answer."""
        limit = job.max_new_tokens
        fits = limit is None or outcome["new_tokens"] <= limit
        return fits and outcome.get("inputs") == self._stamp(job, outcome, limit)

    def _add(self, job: Job, outcome: Outcome) -> None:
        if job.key not in self.outcomes:  # A worker that died may have been heard twice.
            if "answer" in outcome:
                outcome = {**outcome, "inputs": self._stamp(job, outcome, job.max_new_tokens)}
            self._file.append(_row(job, outcome))
            self.outcomes[job.key] = outcome

    def _resume(self) -> None:
        """Takes over the stored answers that are still valid, and sets the others aside."""
        stored = self._file.answers()
        version1_jobs = cache(
            lambda: version1.jobs_by_key(list(self._jobs.values()), self._settings)
        )
        unchanged = version1.unchanged_since(self._file.written_ns, self._inputs)
        stale, kept_version1 = [], 0
        for number, row in stored:
            is_version1 = row.get("version", 1) == 1
            job = (version1_jobs() if is_version1 else self._jobs).get(row["job"])
            if job is None:
                raise self._unknown_job(number, row)
            outcome = _outcome(row)
            if is_version1 and unchanged(job):
                limit = job.max_new_tokens or version1.DEFAULT_LIMIT
                outcome |= {"inputs": self._stamp(job, outcome, limit), "from_version": 1}
            # Of two different answers to one job, the first stays.
            is_first = self.outcomes.get(job.key, outcome) == outcome
            if is_first and self._is_valid(job, outcome):
                self.outcomes[job.key] = outcome
                kept_version1 += is_version1
            else:
                stale.append(row)
        # An input may be back as it was, as when a disk is mounted again. But a user who has
        # deleted the output wants new answers.
        for row in self._file.stale_answers() if self._file.existed else ():
            job = self._jobs.get(row["job"])
            if job and job.key not in self.outcomes and self._is_valid(job, row):
                self.outcomes[job.key] = _outcome(row)
        self._set_aside(stale)
        self._rewrite()
        if kept_version1:
            warnings.warn(
                f"kept {kept_version1} answers from Foveal 0.1, since their inputs are older than "
                f"the output; if one was edited before 0.1 last ran, choose another output",
                stacklevel=1,
            )

    def _drop_changed(self) -> None:
        """Takes back the outcomes whose inputs have changed since their digests were taken."""
        before = {key: self._digest(job) for key, job in self._jobs.items() if not job.error}
        self._forget_digests()
        changed = [key for key, was in before.items() if was != self._digest(self._jobs[key])]
        rows = [_row(self._jobs[key], self.outcomes.pop(key)) for key in changed]
        self.resumed -= set(changed)
        self._set_aside([row for row in rows if "answer" in row])
        if rows:
            self._rewrite()

    def _set_aside(self, rows: Sequence[Row]) -> None:
        if rows:
            self._file.set_aside(rows)
            self.stale += len(rows)
            warnings.warn(
                f"{len(rows)} of the answers went stale, as a document, the model or a limit "
                f"changed; they are now in {self._file.stale_path}",
                stacklevel=1,
            )

    def _rewrite(self) -> None:
        done = (job for key, job in self._jobs.items() if key in self.outcomes)
        self._file.rewrite(_row(job, self.outcomes[job.key]) for job in done)

    def _unknown_job(self, number: int, row: Row) -> FovealError:
        bad = (job for job in self._jobs.values() if job.error and job.line == row["line"])
        return FovealError(
            f"line {number} of {self._file.path} answers a job that has changed or gone, or had "
            f"other settings; delete that line, or choose another output"
            + "".join(f" (in line {job.line} of the jobs, {job.error})" for job in bad)
        )


def _row(job: Job, outcome: Outcome) -> Row:
    columns = {"columns": job.columns} if job.columns else {}
    start = {"job": job.key, "line": job.line, "id": job.id}
    return {**start, **columns, **outcome, "version": RESULTS.version}


def _outcome(row: Row) -> Outcome:
    return {name: value for name, value in row.items() if name not in _OWN_FIELDS}
