"""The store's files. They are only ever added whole or removed, so processes need no lock."""

import os
import re
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from foveal.engine.sizes import parse_size
from foveal.formats import PREFIX

DEFAULT_SIZE = "10GB"
_NAME = re.compile(r"([0-9a-f]+)-([0-9]+)-([0-9]+)-([0-9a-f]+)-([0-9a-f]+)\.safetensors")
_DRAFT_SECONDS = 600  # A draft this old was left by a process that died.


@dataclass(frozen=True)
class Segment:
    """A model's state for the tokens from `start` to `stop` of one text."""

    model: str
    start: int
    stop: int
    parent: str  # A digest of the text's tokens up to `start`.
    own: str  # And up to `stop`.

    @property
    def name(self) -> str:
        return f"{self.model}-{self.start}-{self.stop}-{self.parent}-{self.own}.safetensors"


def size_limit() -> int:
    return parse_size("FOVEAL_CACHE_SIZE", os.environ.get("FOVEAL_CACHE_SIZE") or DEFAULT_SIZE)


class Folder:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        root = root or os.environ.get("FOVEAL_CACHE_DIR") or user_cache_path("foveal", False)
        self.root = Path(os.path.expanduser(root)).absolute()  # noqa: PTH111 (never raises)
        self.path = self.root / f"prefixes-v{PREFIX.version}"
        self.history = self.path / "chat-history"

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
            matches = [_NAME.fullmatch(name) for name in os.listdir(self.path)]  # noqa: PTH208
        except FileNotFoundError:
            return []
        return [Segment(m[1], int(m[2]), int(m[3]), m[4], m[5]) for m in matches if m]

    def stats(self) -> dict[Segment, os.stat_result]:
        found = {}
        for segment in self.segments():
            with suppress(FileNotFoundError):
                found[segment] = self.file(segment).stat()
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
        stats, kept = self.stats(), set(keep)
        excess = sum(info.st_size for info in stats.values()) - limit
        for segment in sorted(stats.keys() - kept, key=lambda s: (stats[s].st_mtime_ns, -s.start)):
            if excess <= 0:
                break
            self.remove(segment)
            excess -= stats[segment].st_size
        return excess <= 0

    def sweep(self, seconds: float = _DRAFT_SECONDS) -> None:
        """Removes the drafts that are older than this."""
        for draft in self.path.glob(".foveal-*"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime >= seconds:
                    shutil.rmtree(draft)
