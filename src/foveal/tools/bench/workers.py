"""Contestants in a benchmark, each in a process of its own so that its peak memory is its own."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any, Protocol

from foveal.errors import FovealError
from foveal.system import peak_memory
from foveal.tools.harness import Decoding


class Runner(Protocol):
    """What a benchmark needs of an engine. It loads its model when it is constructed."""

    # Whether a longer prefill adds to the cache of the last one. If not, each starts from nothing.
    is_incremental: bool

    def prefill(self, ids: Sequence[int]) -> float:
        """Fills the cache with `ids`, which begin with those of the call before.

        Returns the seconds for all of `ids`, those of earlier calls included.
        """

    def decode(self, token: int, count: int) -> Decoding:
        """Times `count` tokens after the context and `token`. Later calls do not see them."""

    def cache_bytes(self) -> int | None: ...


class Worker:
    """Holds one runner in a process of its own."""

    def __init__(self, name: str, make: Callable[[], Runner]) -> None:
        self.name = name
        # Not loky's executor, which replaces a process that has grown, as one with a cache does.
        context = multiprocessing.get_context("spawn")
        self._executor = ProcessPoolExecutor(1, context, _follow_parent)
        self._pid: int | None = None
        try:
            self._pid = self._run(os.getpid)
            self.is_incremental: bool = self._run(_load, make)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the runner."""
        return self._run(_call, method, *arguments)

    def peak_memory(self) -> int:
        """The most bytes that the process has held, beyond those of its imports."""
        return int(self._run(_peak_beyond_imports))

    def close(self) -> None:
        for child in multiprocessing.active_children():
            if child.pid == self._pid:  # A prefill in progress could take minutes to finish.
                child.kill()
        self._executor.shutdown()

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._executor.submit(function, *arguments).result()
        except BrokenExecutor:
            self._pid = None
            raise FovealError(
                f"the process for {self.name} died; if memory ran out, time fewer engines"
            ) from None


_process = SimpleNamespace()  # In a worker's process: its runner, and the memory of its imports.


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends this process if the parent is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def _load(make: Callable[[], Runner]) -> bool:
    warnings.simplefilter("ignore")  # The parent has opened the same model, and shown them.
    _process.imports = peak_memory()
    _process.runner = runner = make()
    return runner.is_incremental


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_process.runner, method)(*arguments)


def _peak_beyond_imports() -> int:
    return int(peak_memory() - _process.imports)
