"""Records which files of the Hub's cache Foveal itself downloaded.

A lost or damaged record only makes files count as another program's, which is the safe side.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foveal.formats import RECEIPT
from foveal.settings import cache_root


@contextmanager
def recording(repository: Path, is_wanted: Callable[[str], object]) -> Iterator[None]:
    """Records the files that appear during a download, even one that fails.

    is_wanted: takes a file's name, and tells Foveal's from any that another program adds meanwhile
    """
    before = set(_files(repository))
    try:
        yield
    finally:
        with suppress(OSError):
            for file in set(_files(repository)) - before:
                if is_wanted(file.name):
                    _folder().mkdir(0o700, parents=True, exist_ok=True)
                    _receipt(file).write_text(_contents(file), "ascii")


def is_ours(file: Path) -> bool:
    """Whether Foveal downloaded a file of a snapshot, and nothing has replaced it since."""
    try:
        return _receipt(file).read_text("ascii") == _contents(file)
    except (OSError, ValueError):
        return False


def forget(files: Iterable[Path]) -> None:
    for file in files:
        _receipt(file).unlink(missing_ok=True)


def _files(repository: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(repository / "snapshots"):
        yield from filter(os.path.exists, (Path(folder, name) for name in names))


def _folder() -> Path:
    return cache_root() / f"downloads-v{RECEIPT.version}"


def _receipt(file: Path) -> Path:
    """One for each file, so that processes need no lock."""
    place = os.fsencode(file.parent.resolve() / file.name)
    return _folder() / f"{hashlib.sha256(place).hexdigest()[:32]}.json"


def _contents(file: Path) -> str:
    info = file.stat()
    stamp = {"bytes": info.st_size, "modified": info.st_mtime_ns}
    return json.dumps({"format": RECEIPT.name, "version": RECEIPT.version, **stamp})
