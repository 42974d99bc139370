"""The store's files. They are only ever added whole or removed, so processes need no lock."""

import math
import os
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from foveal import system
from foveal.formats import PREFIX
from foveal.host.tensorfile import DRAFT_PREFIX
from foveal.settings import cache_root, parse_size

DEFAULT_SIZE = 10**10
_MODEL_DIGITS = 32
_NAME = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)-([0-9]+)-([0-9a-f]+)-([0-9a-f]+)\.safetensors")
# Every prompt lists the folder, so its files are limited too: to one for each of these bytes.
_BYTES_A_FILE, _LEAST_FILES = 2_000_000, 2000
_DRAFT_SECONDS = 600  # A draft this old was left by a process that died.
# The store leaves this much of its disk free, or else as much as it takes itself.
_SPARE_BYTES = 5_000_000_000


class Segment(NamedTuple):
    """A model's state for the tokens from `start` to `stop` of one text."""

    key: str  # A digest of the model and its settings, followed by the client.
    start: int
    stop: int
    first: int  # The token at `start`, which tells apart the texts that branch there.
    parent: str  # A digest of the text's tokens up to `start`.
    own: str  # And up to `stop`.

    @property
    def model(self) -> str:
        return self.key[:_MODEL_DIGITS]

    @property
    def name(self) -> str:
        return "-".join(map(str, self)) + ".safetensors"


def _parse(name: str) -> Segment | None:
    m = _NAME.fullmatch(name)
    return m and Segment(m[1], int(m[2]), int(m[3]), int(m[4]), m[5], m[6])


def _last_uses(stats: dict[Segment, os.stat_result]) -> dict[Segment, int]:
    """When each segment, or any that continues it, was last used."""
    used: dict[Segment, int] = {}
    continued: dict[tuple[str, str], int] = {}  # By the key and digest of the text before.
    for s in sorted(stats, key=lambda s: -s.start):
        used[s] = max(stats[s].st_mtime_ns, continued.get((s.key, s.own), 0))
        continued[s.key, s.parent] = max(used[s], continued.get((s.key, s.parent), 0))
    return used


def size_limit() -> int:
    setting = os.environ.get("FOVEAL_CACHE_SIZE")
    return parse_size("FOVEAL_CACHE_SIZE", setting) if setting else DEFAULT_SIZE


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
        system.make_private(self.path)  # Or others could read the text, and forge what was read.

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

    def touch(self, segments: Iterable[Segment]) -> None:
        """Records a use of these segments, which also counts for those that they continue."""
        now = time.time_ns()
        for segment in segments:
            with suppress(OSError):
                os.utime(self.file(segment), ns=(now, now))

    def remove(self, segment: Segment) -> None:
        self.file(segment).unlink(missing_ok=True)

    def evict(self, limit: int, keep: Iterable[Segment]) -> bool:
        """Removes the least recently used, from their ends. False if `keep` alone is too much."""
        present = self._measure()
        excess, max_files = sum(present.values()) - limit, max(limit // _BYTES_A_FILE, _LEAST_FILES)
        surplus = len(present) - max_files * 9 // 10 if len(present) > max_files else 0
        if excess <= 0 and not surplus:
            return True
        freed = self._remove_oldest(keep, excess, surplus)
        return freed >= excess or sum(info.st_size for info in self.stats().values()) <= limit

    def leave_room(self, incoming: int = 0, keep: Sequence[Segment] = ()) -> bool:
        """Evicts until the disk would have room to spare after `incoming` more bytes.

        False, with nothing evicted, if those bytes and `keep` alone are too much.
        """
        disk = shutil.disk_usage(self.path)
        if disk.free - incoming >= _SPARE_BYTES or not disk.total:  # Some report no size at all.
            return True
        present = self._measure()
        stored = sum(present.values())
        available = stored + disk.free
        allowed = available - min(available // 2, _SPARE_BYTES) - incoming
        if sum(present.get(segment, 0) for segment in keep) > allowed:
            return False
        if stored > allowed:
            self._remove_oldest(keep, stored - allowed)
        return True

    def give_way(self, size: int) -> None:
        """Evicts what it must for a file of `size` bytes that is not the store's own."""
        with suppress(OSError):  # There may be no store yet.
            if not self.leave_room(size):
                self._remove_oldest((), size)

    def halve(self, keep: Sequence[Segment]) -> bool:
        """Evicts half of the store, for a disk that refuses a file. False if nothing could go."""
        return self._remove_oldest(keep, sum(self._measure().values()) // 2) > 0

    def _measure(self) -> dict[Segment, int]:
        """The size of each segment."""
        present = self.segments()
        fresh = self.stats(segment for segment in present if segment not in self._sizes)
        sizes = self._sizes | {segment: info.st_size for segment, info in fresh.items()}
        self._sizes = {segment: sizes.get(segment, 0) for segment in present}
        return self._sizes

    def _remove_oldest(self, keep: Iterable[Segment], size: int, count: int = 0) -> int:
        """Removes at least `size` bytes and `count` files, if it can. Returns the bytes."""
        stats, freed = self.stats(), 0
        used = _last_uses(stats)
        for segment in sorted(stats.keys() - set(keep), key=lambda s: (used[s], -s.start)):
            if freed >= size and count <= 0:
                break
            try:
                self.remove(segment)
            except PermissionError:
                if system.MOVES_OPEN_FILES:
                    raise
                continue  # A cache is reading its rows in place.
            freed, count = freed + stats[segment].st_size, count - 1
        return freed

    def sweep(self, seconds: float = _DRAFT_SECONDS) -> None:
        """Removes the drafts that are older than this."""
        if time.monotonic() - self._swept < seconds:
            return
        self._swept = time.monotonic()
        # Foveal 0.1 kept each draft in a folder.
        for draft in (*self.path.glob(f"{DRAFT_PREFIX}*"), *self.path.glob(".foveal-*")):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime >= seconds:
                    shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
