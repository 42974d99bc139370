"""Writes a result to a path that the user names, and never over a file of another kind."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from foveal import system
from foveal.errors import FovealError

_BYTES_TO_RECOGNISE = 1 << 20
_OTHER_USERS = (stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)  # Reading; any access.


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str  # For messages, such as "a page from `foveal inspect`".
    recognises: Callable[[bytes], bool]  # Whether a file with these first bytes is of that kind.

    def check(self) -> None:
        """Raises unless the result can be written. Call it before the work, to fail early."""
        path = self.path
        with explain_write_errors(path):
            target = Path(os.path.realpath(path))
            is_other = path.exists() and not (path.is_file() or self._is_stream)
            if str(path) == "-" or is_other or not target.parent.is_dir():
                raise FovealError(f"cannot write {path}: name a file in a folder that exists")
            if path.is_file():
                with path.open("rb") as file:
                    start = file.read(_BYTES_TO_RECOGNISE)
                if start and not self.recognises(start):
                    raise FovealError(
                        f"{path} exists and is not {self.kind}; name another file, or remove it"
                    )
            written = [path] if self._is_stream else [target.parent, target]
            if not all(os.access(place, os.W_OK) for place in written if place.exists()):
                raise FovealError(f"cannot write {path}: permission denied")

    def write(self, content: bytes, sources: Iterable[Path] = ()) -> None:
        """Replaces the file, or the one that it links to, whole or not at all.

        It keeps its permissions, but is closed to users who may not read one of `sources`.
        """
        self.check()  # Another file may have come there during the work.
        with explain_write_errors(self.path):
            if self._is_stream:
                self.path.write_bytes(content)
                return
            target = Path(os.path.realpath(self.path))
            with replacing(target) as draft:
                draft.write_bytes(content)
                mode = (target if target.exists() else draft).stat().st_mode
                draft.chmod(stat.S_IMODE(mode) & ~_denied_by(sources))

    @property
    def _is_stream(self) -> bool:
        """A pipe or a device such as /dev/null, which holds nothing to lose."""
        return self.path.is_fifo() or self.path.is_char_device()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. That file takes the place of `path` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=".foveal-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        yield draft
        system.sync_file(draft)
        draft.replace(path)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FovealError(f"cannot write {path}: {error.strerror}") from error


def _denied_by(sources: Iterable[Path]) -> int:
    """The permission bits to clear: those of the group or others, if they cannot read a source."""
    denied = 0
    for source in sources:
        with suppress(OSError):
            mode = source.stat().st_mode
            if not stat.S_ISFIFO(mode):  # A pipe's mode says nothing about what flows through it.
                denied |= sum(access for read, access in _OTHER_USERS if not mode & read)
    return denied
