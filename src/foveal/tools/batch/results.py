"""The file of results: one JSON object a line, which is also the record of what is done."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from foveal.errors import FovealError
from foveal.formats import RESULTS
from foveal.tools.lock import RunLock
from foveal.tools.output import explain_write_errors, replacing

Row = dict[str, Any]  # One line. docs/batch.md has the fields.
_START = b'{"job": '
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # To some readers.


class ResultsFile:
    """An output that one run holds until `close`, and the file of stale answers beside it."""

    def __init__(self, path: Path, make_room: Callable[[int], None]) -> None:
        """`make_room` is told how many bytes are about to be written, before each whole file."""
        self.path = Path(os.path.realpath(path))
        self.stale_path = self.path.with_name(f"{self.path.name}.stale")
        self._make_room = make_room
        make_room(0)
        with explain_write_errors(self.path):
            self.existed = self.path.exists()
            if self.existed and not self.path.is_file():
                raise FovealError(f"{path} is not a regular file, which resuming needs")
            self.path.open("ab").close()
            self._lock = RunLock(self.path)
            self._file = self.path.open("ab", buffering=0)
            self.written_ns = self.path.stat().st_mtime_ns

    def answers(self) -> list[tuple[int, Row]]:
        """The lines that hold an answer, each with its number."""
        return list(_answers(self.path))

    def stale_answers(self) -> list[Row]:
        return [row for _, row in _answers(self.stale_path)] if self.stale_path.exists() else []

    def set_aside(self, rows: Iterable[Row]) -> None:
        """Adds answers to the file of stale ones, before `rewrite` drops them from the output."""
        lines = dict.fromkeys(map(_line, [*self.stale_answers(), *rows]))
        with explain_write_errors(self.stale_path), replacing(self.stale_path) as draft:
            self._fill(draft, b"".join(lines))

    def append(self, row: Row) -> None:
        with explain_write_errors(self.path):
            rest = _line(row)
            while rest:
                rest = rest[self._file.write(rest) :]

    def rewrite(self, rows: Iterable[Row]) -> None:
        """Makes the output hold just these rows, whole or not at all."""
        content = b"".join(map(_line, rows))
        with explain_write_errors(self.path):
            if content == self.path.read_bytes():  # The disk may have no room for a copy.
                return
            with replacing(self.path) as draft:
                self._fill(draft, content)
                self._lock.extend_to(draft)
                self._file.close()  # Windows cannot replace an open file.
            self._file = self.path.open("ab", buffering=0)

    def close(self) -> None:
        self._file.close()
        self._lock.close()

    def _fill(self, draft: Path, content: bytes) -> None:
        self._make_room(len(content))
        draft.write_bytes(content)
        shutil.copymode(self.path, draft)


def _answers(path: Path) -> Iterator[tuple[int, Row]]:
    with explain_write_errors(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                cut = not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[:8])
                if cut or not line.strip():  # A kill can leave half a line.
                    continue
                row = None
            version = row.get("version", 1) if isinstance(row, dict) else None
            if isinstance(version, int) and version > RESULTS.version:
                raise FovealError(f"{path} was written by a later release of Foveal; upgrade")
            if version not in (1, RESULTS.version) or not _is_result(row):
                raise FovealError(f"line {number} of {path} is not a result; choose another output")
            if "answer" in row:
                yield number, row


def _is_result(row: Row) -> bool:
    kinds: dict[str, type] = {"job": str, "line": int}
    if "answer" in row:
        kinds |= {"finish_reason": str, "new_tokens": int}
    return "id" in row and all(isinstance(row.get(name), kind) for name, kind in kinds.items())


def _line(row: Row) -> bytes:
    text = json.dumps(row, ensure_ascii=False).translate(_LINE_ENDS)
    return text.encode(errors="backslashreplace") + b"\n"
