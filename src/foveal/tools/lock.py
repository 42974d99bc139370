"""Keeps other runs from a file or a folder that one run is writing."""

import os
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout, lock_descriptor

from foveal import system
from foveal.errors import FovealError


class RunLock:
    """Held until `close`, or until the process ends. `path` must exist."""

    def __init__(self, path: Path) -> None:
        self._held = ExitStack()
        try:
            if not (self._lock(path) if system.MOVES_OPEN_FILES else self._lock_beside(path)):
                raise FovealError(f"another run is writing {path}")
        except BaseException:
            self.close()
            raise

    def extend_to(self, draft: Path) -> None:
        """Also covers a file that is about to take the locked one's place."""
        if system.MOVES_OPEN_FILES:
            self._lock(draft)

    def close(self) -> None:
        self._held.close()

    def _lock(self, path: Path) -> bool:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # As NFS asks.
        self._held.callback(os.close, descriptor)
        alone = lock_descriptor(descriptor, blocking=False)
        # Another run may have replaced the file between the opening and the lock.
        return alone and os.path.samestat(os.fstat(descriptor), path.stat())

    def _lock_beside(self, path: Path) -> bool:
        """Windows opens no folder, and a locked file can be neither read nor replaced there."""
        path = path.resolve()
        lock = FileLock(path.parent / f".{path.name}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._held.callback(lock.release)
        return True
