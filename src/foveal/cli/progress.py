"""Shows the steps under way on stderr: one line on a terminal, and now and then in a log."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from weakref import WeakKeyDictionary

from foveal.cli.eta import Clock
from foveal.progress import BYTES, Step, listening
from foveal.settings import format_size

_DRAW_SECONDS = 0.25  # What ends sooner is never drawn.
_LOG_SECONDS = 30
_BAR_WIDTH, _LEAST_NAME = 20, 16

_lock = threading.RLock()  # Steps come from any thread.
_drawn = 0  # The width of the line that is on the terminal.


@contextmanager
def showing() -> Iterator[None]:
    """Shows every step of the block."""
    display = _Display(sys.stderr.isatty() and os.environ.get("TERM") != "dumb")
    try:
        with listening(display.update):
            yield
    finally:
        display.close()


@contextmanager
def erased() -> Iterator[None]:
    """Keeps the line off the terminal while the block writes there."""
    with _lock:
        if _drawn:
            _draw("")
        yield


class _Display:
    def __init__(self, is_terminal: bool) -> None:
        self._is_terminal = is_terminal
        self._interval = _DRAW_SECONDS if is_terminal else _LOG_SECONDS
        # From the outermost. Weak, since Ctrl-C may keep a step from telling its end.
        self._steps: WeakKeyDictionary[Step, Clock] = WeakKeyDictionary()
        self._shown_at = time.perf_counter()
        self._ticker: threading.Timer | None = None

    def update(self, step: Step) -> None:
        with _lock:
            now = time.perf_counter()
            if step.is_over:
                self._steps.pop(step, None)
            else:
                if not self._steps and now - self._shown_at > 2 * self._interval:
                    self._shown_at = now  # The user was typing, or reading an answer.
                if step not in self._steps:
                    self._steps[step] = Clock(now)
                self._steps[step].record(step, now)
            if not self._steps:
                with erased():  # Results come next, on the same terminal.
                    return
            if now - self._shown_at >= self._interval:
                self._show(now)
            self._tick_later()

    def close(self) -> None:
        with erased():
            self._steps.clear()
            ticker = self._ticker
        if ticker is not None:
            ticker.cancel()
            ticker.join()

    def _tick_later(self) -> None:
        """An import or a kernel reports nothing for seconds. No thread wakes between steps."""
        if self._ticker is None and self._steps:
            wait = self._shown_at + self._interval - time.perf_counter()
            self._ticker = threading.Timer(max(wait, 0.05), self._tick)
            self._ticker.daemon = True
            self._ticker.start()

    def _tick(self) -> None:
        with _lock:
            self._ticker = None
            if (now := time.perf_counter()) - self._shown_at >= self._interval:
                self._show(now)
            self._tick_later()

    def _show(self, now: float) -> None:
        self._shown_at = now
        steps = list(self._steps.items())
        with suppress(OSError):  # A terminal that has gone is no reason to stop the work.
            if steps and self._is_terminal:
                _draw(_line(steps, now, _columns()))
            elif any(step.total for step, _ in steps):
                print(_line(steps, now, None), file=sys.stderr, flush=True)


def _line(steps: list[tuple[Step, Clock]], now: float, columns: int | None) -> str:
    """The outermost step that has a total, then the innermost. With no columns, no bar."""
    step, clock = next((pair for pair in steps if pair[0].total), steps[-1])
    left, inner = clock.remaining(step, now), steps[-1][0]
    parts = [_count(step), step.remark]
    if left is None:
        parts.append(f"{timedelta(seconds=int(now - clock.began))} so far")
    else:
        parts.append(f"{timedelta(seconds=round(left))} left")
    text = ", ".join(filter(None, parts))
    if inner is not step:
        text += f" | {inner.name} {_count(inner)}".rstrip()
    name, bar = step.name, ":"
    if columns is not None:
        room = columns - len(text) - 1
        if step.total:
            width = max(min(room - len(name) - 3, _BAR_WIDTH), _BAR_WIDTH // 2)
            bar = f" [{'#' * (width * min(step.done, step.total) // step.total):-<{width}}]"
        if len(name) > (room := max(room - len(bar), _LEAST_NAME)):
            name = f"{name[: room - 3]}..."
    line = f"{name}{bar} {text}"
    return "".join(c if c.isprintable() else "?" for c in line)[:columns]


def _count(step: Step) -> str:
    if not step.total:
        return ""
    if step.unit == BYTES:
        return f"{format_size(step.done)}/{format_size(step.total)}"
    return f"{step.done}/{step.total} {step.unit}" if step.unit else f"{step.done / step.total:.0%}"


def _columns() -> int:
    """One less than the terminal has, since a full line would wrap."""
    try:
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
    except (OSError, ValueError):
        return 79


def _draw(line: str) -> None:
    """Needs only a carriage return, which every system's terminal obeys."""
    global _drawn
    padded, _drawn = line.ljust(_drawn), len(line)
    print(f"\r{padded}\r", end="", file=sys.stderr, flush=True)
