"""Lets any code say which long step it is in, and how far it has come, to whoever listens.

    with Step("Indexing", len(passages), "passages") as step:
        for passage in passages:
            ...
            step.advance()

Count in a unit whose items cost about the same, such as bytes and not files, since the time left
is estimated from it. With no listener, a step costs next to nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

BYTES = "bytes"  # The unit that is shown as MB or GB.


@dataclass(eq=False)
class Step:
    """Begins and ends with a `with` block. Steps may nest."""

    name: str  # What is being done, such as "Rounding the weights".
    total: int | None = None  # None while it is unknown.
    unit: str = ""  # With none, only the share that is done means anything to a user.
    done: int = 0
    deepens: bool = False  # Whether each item costs more than the last, as a prompt's tokens do.
    remark: str = ""
    seconds_left: float | None = None  # From code that can tell better than the pace so far.
    is_over: bool = False

    def __enter__(self) -> Self:
        self._tell()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def update(self, done: int, total: int | None = None) -> None:
        self.done, self.total = done, self.total if total is None else total
        self._tell()

    def advance(self, count: int = 1) -> None:
        self.update(self.done + count)

    def end(self) -> None:
        """Ends the step before its block does."""
        if not self.is_over:
            self.is_over = True
            self._tell()

    def _tell(self) -> None:
        for listener in _listeners:
            listener(self)


Listener = Callable[[Step], None]

_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener` whenever a step of this process begins, advances or ends."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
