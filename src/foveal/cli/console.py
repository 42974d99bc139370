"""What commands write to the terminal besides their results."""

import re
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from foveal.engine.eta import PrefillClock

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_SECONDS = 30
_QUICK_TOKENS = 128  # A bar for so few would only flicker.


def printable(text: str) -> str:
    """`text` without control characters, which a terminal would obey."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)


def note(message: str) -> None:
    """Writes one line to stderr."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Writes to stdout, with every column but the first aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left")
    for row in rows:
        table.add_row(*row)
    print(printable(title))
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 100)  # Wrapping is better than a figure cut short.
    console.print(table)


class ReadingProgress:
    """A bar on a terminal, and an occasional line in a log."""

    def __init__(self, total: int, label: str = "Reading", start: int = 0) -> None:
        self._label = label
        console = Console(stderr=True)
        self._clock = PrefillClock(total, start)
        self._start = self._logged = time.perf_counter()
        self._bar = Progress(
            TextColumn(label),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("tokens{task.description}"),
            console=console,
            transient=True,
            auto_refresh=False,  # A refreshing thread would take a core from the kernels.
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total, completed=start)

    def __enter__(self) -> "ReadingProgress":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int) -> None:
        now = time.perf_counter()
        self._clock.record(done, now - self._start)
        left = f", {timedelta(seconds=round(self._clock.remaining() or 0))} left"
        self._bar.update(self._task, completed=done, description=left, refresh=True)
        if done >= self._clock.total:
            self.__exit__()  # The answer starts next, on the same terminal.
        elif self._bar.disable and now - self._logged > _LOG_SECONDS:
            self._logged = now
            note(f"{self._label} {done}/{self._clock.total} tokens{left}")


class SessionProgress:
    """A bar for each time that a session reads. Close it after any reading that may be cut."""

    def __init__(self) -> None:
        self._progress: ReadingProgress | None = None

    def update(self, done: int, total: int) -> None:
        if self._progress is not None:
            self._progress.update(done)
        elif total - done > _QUICK_TOKENS:
            self._progress = ReadingProgress(total, start=done).__enter__()
        if done == total:
            self.close()

    def close(self) -> None:
        if self._progress is not None:
            self._progress.__exit__()
            self._progress = None
