"""The index's file: what was read from documents and computed for them, found again by key.

It is only a cache. Whatever goes wrong with it is a miss, and each value has a checksum.
"""

import os
import sqlite3
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from foveal.formats import LIBRARY
from foveal.system import make_private

MAX_BYTES = 1_000_000_000  # Past this, what was used longest ago goes.
_BUSY_SECONDS = 5  # Another process holds the file only while it commits.
_COMMIT_SECONDS = 1  # The most work that a killed process loses.
_USE_SECONDS = 3600  # A use is noted so seldom that most runs write nothing.
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS entries (
        key TEXT PRIMARY KEY, file BLOB, used REAL, checksum BLOB, value BLOB
    );
"""


class Usage(NamedTuple):
    documents: int  # The files whose text it holds.
    bytes: int
    last_used: float  # In seconds since the epoch.


class Store:
    """Reads and writes inside a `with` block, one thread at a time. Without `root` it is empty."""

    def __init__(self, root: Path | None) -> None:
        self.path = (root or Path()) / f"library-v{LIBRARY.version}"
        self._file = self.path / "index.sqlite"
        self._is_off = root is None
        self._connection: sqlite3.Connection | None = None
        self._new: list[tuple[str, bytes | None, float, bytes, bytes]] = []
        self._used: list[str] = []
        self._committed, self._has_grown = time.monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._commit()
        if self._has_grown:
            self._trim()
        self._close()

    def get(self, key: str) -> bytes | None:
        if self._is_off or not (self._connection or os.path.exists(self._file)):  # noqa: PTH110
            return None
        with self._forgiving():
            query = "SELECT used, checksum, value FROM entries WHERE key = ?"
            for used, checksum, value in self._connect().execute(query, (key,)).fetchall():
                if isinstance(value, bytes) and checksum == _checksum(key, value):
                    if not isinstance(used, float) or time.time() - used > _USE_SECONDS:
                        self._used.append(key)
                    return value
        return None

    def put(self, key: str, value: bytes, file: Path | None = None) -> None:
        """A value that holds the text of a `file` is removed once that file is gone."""
        if not self._is_off:
            owner = os.fsencode(file) if file else None
            self._new.append((key, owner, time.time(), _checksum(key, value), value))
            if time.monotonic() - self._committed >= _COMMIT_SECONDS:
                self._commit()

    def usage(self) -> Usage:
        documents, size, used = 0, 0, 0.0
        with self, suppress(OSError, sqlite3.Error):
            info = self._file.stat()
            size, used = info.st_size, info.st_mtime
            query = "SELECT count(file) FROM entries WHERE length(value)"
            (documents,) = self._connect().execute(query).fetchone()
        return Usage(documents, size, used)

    def clear(self) -> None:
        self._close()
        for file in self.path.glob(f"{self._file.name}*"):  # With its journal.
            file.unlink(missing_ok=True)

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            make_private(self.path)
            with suppress(FileExistsError):  # SQLite would let everyone read it.
                self._file.touch(0o600, exist_ok=False)
            self._connection = sqlite3.connect(self._file, _BUSY_SECONDS, check_same_thread=False)
            self._connection.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
            if not self._connection.execute("SELECT 1 FROM sqlite_master").fetchall():
                self._connection.executescript(_SCHEMA)
        return self._connection

    def _commit(self) -> None:
        new, used, self._new, self._used = self._new, self._used, [], []
        if (new or used) and not self._is_off:
            with self._forgiving(warn=bool(new)), self._connect() as database:
                database.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", new)
                uses = [(time.time(), key) for key in used]
                database.executemany("UPDATE entries SET used = ? WHERE key = ?", uses)
                self._has_grown |= bool(new)
        self._committed = time.monotonic()

    def _trim(self) -> None:
        self._has_grown = False
        with self._forgiving(), self._connect() as database:
            query = "SELECT key, file, length(value) FROM entries ORDER BY used DESC"
            size, unwanted = 0, []
            for key, file, length in database.execute(query).fetchall():
                is_gone = isinstance(file, bytes) and not os.path.exists(file)  # noqa: PTH110
                if is_gone or (size := size + (length or 0)) > MAX_BYTES:
                    unwanted.append((key,))
            database.executemany("DELETE FROM entries WHERE key = ?", unwanted)

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _forgiving(self, warn: bool = False) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeError) as error:
            self._close()
            if _is_damage(error):
                with suppress(OSError):
                    self.clear()
                return
            # A busy file would cost its timeout on every call.
            self._is_off = warn or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY
            if warn:
                cause = getattr(error, "strerror", None) or error
                message = f"cannot keep the index in {self.path}, so each start is slow: {cause}"
                warnings.warn(message, stacklevel=1)


def _is_damage(error: Exception) -> bool:
    """As opposed to a file that is busy, full or forbidden."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    damage = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
    return not isinstance(error, OSError) and code in damage


def _checksum(key: str, value: bytes) -> bytes:
    return xxhash.xxh3_128_digest(value, xxhash.xxh3_64_intdigest(key.encode()))
