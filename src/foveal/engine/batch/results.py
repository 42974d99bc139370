"""The file of results, which is also the record of what is done."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foveal.engine.batch.jobs import Job
from foveal.errors import FovealError

Outcome = dict[str, Any]  # An answer with its counts, or an error.
_START = b'{"job": '


class Results:
    """Opening keeps the answers so far. Errors are dropped, so that their jobs are tried again."""

    def __init__(self, path: Path, jobs: Sequence[Job]) -> None:
        self._path, self._jobs = Path(os.path.realpath(path)), {job.key: job for job in jobs}
        self.outcomes: dict[str, Outcome] = {}
        if self._path.exists() and not self._path.is_file():
            raise FovealError(f"{path} is not a regular file, which resuming needs")
        with self._explained():
            self._file = self._path.open("a+b", buffering=0)
            try:
                self._lock()
                self._recall()
                self.tidy()
            except BaseException:
                self.close()
                raise

    def add(self, key: str, outcome: Outcome) -> None:
        if key not in self.outcomes:  # A worker that died may have been heard twice.
            with self._explained():
                line = self._line(key, outcome)
                while line:
                    line = line[self._file.write(line) :]
            self.outcomes[key] = outcome

    def tidy(self) -> None:
        """Rewrites the file, whole or not at all, in the jobs' order."""
        with (
            self._explained(),
            tempfile.TemporaryDirectory(prefix=".foveal-", dir=self._path.parent) as folder,
        ):
            draft = Path(folder, "draft")
            keys = (key for key in self._jobs if key in self.outcomes)
            draft.write_bytes(b"".join(self._line(key, self.outcomes[key]) for key in keys))
            shutil.copymode(self._path, draft)
            old, self._file = self._file, draft.open("a+b", buffering=0)
            with old:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                os.fsync(self._file.fileno())
                draft.replace(self._path)

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except BlockingIOError:
            alone = False
        if not alone:
            raise FovealError(f"another run is writing {self._path}")

    def _recall(self) -> None:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    outcome = json.loads(line)
                    key, _, _ = (outcome.pop(name) for name in ("job", "line", "id"))
                    known = key in self._jobs
                except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
                    cut = not line.endswith(b"\n") and _START.startswith(line[:8].rstrip(b"\0"))
                    if cut or not line.strip():  # A kill can leave half a line.
                        continue
                    raise FovealError(
                        f"line {number} of {self._path} is not a result; choose another output"
                    ) from None
                if "answer" in outcome and not known:
                    raise FovealError(
                        f"line {number} of {self._path} answers a job that has changed or gone, or "
                        f"had other settings; delete that line, or choose another output"
                    )
                if "answer" in outcome:
                    self.outcomes[key] = outcome

    def _line(self, key: str, outcome: Outcome) -> bytes:
        job = self._jobs[key]
        text = json.dumps(
            {"job": key, "line": job.line, "id": job.id, **outcome}, ensure_ascii=False
        )
        # Some readers end lines at these.
        text = text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
        return text.encode(errors="backslashreplace") + b"\n"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FovealError(f"cannot write {self._path}: {error.strerror}") from error
