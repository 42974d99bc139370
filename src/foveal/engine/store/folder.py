"""The store's files. They are only ever added whole or removed, so processes need no lock."""

import math
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from foveal.formats import PREFIX
from foveal.settings import cache_root, parse_size

DEFAULT_SIZE = "10GB"
_NAME = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)-([0-9]+)-([0-9a-f]+)-([0-9a-f]+)\.safetensors")
# Every prompt lists the folder, so its files are limited too: to one for each of these bytes.
_BYTES_A_FILE, _LEAST_FILES = 2_000_000, 2000
_DRAFT_SECONDS = 600  # A draft this old was left by a process that died.


class Segment(NamedTuple):
    """A model's state for the tokens from `start` to `stop` of one text."""

    model: str
    start: int
    stop: int
    first: int  # The token at `start`, which tells apart the texts that branch there.
    parent: str  # A digest of the text's tokens up to `start`.
    own: str  # And up to `stop`.

    @property
    def name(self) -> str:
        return "-".join(map(str, self)) + ".safetensors"


def _parse(name: str) -> Segment | None:
    m = _NAME.fullmatch(name)
    return m and Segment(m[1], int(m[2]), int(m[3]), int(m[4]), m[5], m[6])


def size_limit() -> int:
    return parse_size("FOVEAL_CACHE_SIZE", os.environ.get("FOVEAL_CACHE_SIZE") or DEFAULT_SIZE)


class Folder:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = cache_root(root)
        self.path = self.root / f"prefixes-v{PREFIX.version}"
        self.history = self.path / "chat-history"
        # Files never change, so what a name stands for is worked out once.
        self._known: dict[str, Segment | None] = {}
        self._sizes: dict[Segment, int] = {}
        self._swept = -math.inf

    def create(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        info = self.path.stat()
        if info.st_uid != os.getuid():  # Its owner could read the text, and forge what was read.
            raise PermissionError(0, "it belongs to another user")
        if info.st_mode & 0o077:
            self.path.chmod(stat.S_IMODE(info.st_mode) & 0o700)

    def segments(self) -> list[Segment]:
        try:
            names = os.listdir(self.path)  # noqa: PTH208 (paths are slow to make)
        except FileNotFoundError:
            return []
        self._known = {name: self._known.get(name) or _parse(name) for name in names}
        return [segment for segment in self._known.values() if segment]

    def stats(self, segments: Iterable[Segment] | None = None) -> dict[Segment, os.stat_result]:
        found = {}
        for segment in self.segments() if segments is None else segments:
            with suppress(FileNotFoundError):
                found[segment] = os.stat(f"{self.path}/{segment.name}")  # noqa: PTH116
        return found

    def file(self, segment: Segment) -> Path:
        return self.path / segment.name

    def touch(self, chain: Iterable[Segment]) -> None:
        """Gives a text's segments one time of use, so that none is older than its followers."""
        now = time.time_ns()
        for segment in chain:
            with suppress(OSError):
                os.utime(self.file(segment), ns=(now, now))

    def remove(self, segment: Segment) -> None:
        self.file(segment).unlink(missing_ok=True)

    def evict(self, limit: int, keep: Iterable[Segment]) -> bool:
        """Removes the least recently used, from their ends. False if `keep` alone is too much."""
        present = self.segments()
        fresh = self.stats(segment for segment in present if segment not in self._sizes)
        sizes = self._sizes | {segment: info.st_size for segment, info in fresh.items()}
        self._sizes = {segment: sizes.get(segment, 0) for segment in present}
        excess, most = sum(self._sizes.values()) - limit, max(limit // _BYTES_A_FILE, _LEAST_FILES)
        surplus = len(present) - most * 9 // 10 if len(present) > most else 0
        if excess <= 0 and not surplus:
            return True
        stats = self.stats(set(present) - set(keep))
        for segment in sorted(stats, key=lambda s: (stats[s].st_mtime_ns, -s.start)):
            if excess <= 0 and surplus <= 0:
                break
            self.remove(segment)
            excess, surplus = excess - stats[segment].st_size, surplus - 1
        return excess <= 0 or sum(info.st_size for info in self.stats().values()) <= limit

    def sweep(self, seconds: float = _DRAFT_SECONDS) -> None:
        """Removes the drafts that are older than this."""
        if time.monotonic() - self._swept < seconds:
            return
        self._swept = time.monotonic()
        for draft in self.path.glob(".foveal-*"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime >= seconds:
                    shutil.rmtree(draft)
