"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta

from foveal.cli.console import note
from foveal.cli.eta import PrefillClock
from foveal.progress import BYTES, Step

_LOG_SECONDS = 30
_QUICK_TOKENS, _QUICK_BYTES = 128, 10**7  # A bar for so few would only flicker.


class _Bar:
    def __init__(self, label: str, unit: str, done: int, total: int) -> None:
        from rich.console import Console  # Here, since rich is slow to import for a warm start.
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        self._label, self._unit, self._total = label, unit, total
        console = Console(stderr=True)
        self._start = self._logged = time.perf_counter()
        self._bar = Progress(
            TextColumn(label),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn(unit + "{task.description}"),
            console=console,
            transient=True,
            auto_refresh=False,  # A refreshing thread would take a core from the kernels.
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._bar.start()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _show(self, done: int, remark: str) -> None:
        self._bar.update(self._task, completed=done, description=remark, refresh=True)
        now = time.perf_counter()
        if self._bar.disable and done < self._total and now - self._logged > _LOG_SECONDS:
            self._logged = now
            note(f"{self._label} {done}/{self._total} {self._unit}{remark}")


def _left(seconds: float) -> str:
    return f", {timedelta(seconds=round(seconds))} left"


class ReadingProgress(_Bar):
    def __init__(self, total: int, label: str = "Reading", start: int = 0) -> None:
        super().__init__(label, "tokens", start, total)
        self._clock = PrefillClock(total, start)

    def update(self, done: int) -> None:
        self._clock.record(done, time.perf_counter() - self._start)
        self._show(done, _left(self._clock.remaining() or 0))
        if done >= self._total:
            self.close()  # The answer starts next, on the same terminal.


@contextmanager
def passes(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar for one of several models that read the same text."""
    with closing(ReadingProgress(total, f"Reading with {name}")) as progress:
        yield progress.update


class TrainingProgress(_Bar):
    def __init__(self, total: int) -> None:
        super().__init__("Training", "steps", 0, total)

    def update(self, done: int, stage: str, loss: float) -> None:
        # No estimate of the time left: the second stage's steps are slower by an unknown factor.
        elapsed = timedelta(seconds=round(time.perf_counter() - self._start))
        self._show(done, f", on {stage}, loss {loss:.3g}, {elapsed} so far")


class JobProgress(_Bar):
    def __init__(self, done: int, total: int) -> None:
        super().__init__("Answered", "jobs", done, total)
        self._first = self._done = done

    def update(self, done: int) -> None:
        self._done = done
        ahead = (self._total - done) / max(done - self._first, 1)
        # Early on, the time is mostly that of starting up.
        self._show(done, _left((time.perf_counter() - self._start) * ahead) if ahead < 20 else "")

    def reading(self, done: int, total: int) -> None:
        if total - done > _QUICK_TOKENS:
            self._show(self._done, f", reading {done}/{total} tokens")


class _MegabyteProgress(_Bar):
    def update(self, done: int) -> None:
        self._show(done // 10**6, "")


class PreparingProgress:
    """A bar for each step of preparing a model. Close it in case a step is interrupted."""

    def __init__(self) -> None:
        self._progress: _MegabyteProgress | None = None

    def update(self, step: Step) -> None:
        done, total = step.done, step.total or 0
        if step.unit != BYTES or not total:
            return
        if self._progress is None and total >= _QUICK_BYTES:
            self._progress = _MegabyteProgress(step.name, "MB", 0, total // 10**6)
        if self._progress is not None:
            self._progress.update(done)
        if step.is_over:
            self.close()

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None


class SessionProgress:
    """A bar for each of a session's prefills. Close it in case one is interrupted."""

    def __init__(self) -> None:
        self._progress: ReadingProgress | None = None

    def update(self, done: int, total: int) -> None:
        if self._progress is not None:
            self._progress.update(done)
        elif total - done > _QUICK_TOKENS:
            self._progress = ReadingProgress(total, start=done)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None
