"""The folder of all prepared models.

Each is written as a draft and renamed when it is whole, and a mapped file outlives its removal or,
on Windows, cannot be removed. So processes need no lock.
"""

import errno
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from foveal import system
from foveal.formats import PREPARED
from foveal.host.tensorfile import DamagedFileError
from foveal.host.weights import Weight
from foveal.loading.prepared.files import (
    read_model,
    read_weights,
    size_on_disk,
    write_folder,
    write_model,
)
from foveal.loading.prepared.manifest import Origin, read_manifest
from foveal.loading.prepared.model import PreparedModel
from foveal.loading.prepared.weights_file import file_size
from foveal.settings import cache_root

T = TypeVar("T")

_MODEL_NAME, _DRAFT_PREFIX = re.compile("[0-9a-f]{32}"), ".draft-"
_DEAD_DRAFT_SECONDS = 600  # A draft that nobody has written to for so long has lost its process.
# As the prefix store does, a model leaves this much of its disk free, or else as much as it takes.
_SPARE_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Entry:
    path: Path
    origin: Origin | None  # None if its manifest cannot be read.
    bytes: int
    last_used: float  # In seconds since the epoch.


class PreparedFolder:
    def __init__(self) -> None:
        self._root = cache_root()
        self.path = self._root / f"models-v{PREPARED.version}"

    def find(self, origin: Origin) -> PreparedModel | None:
        """The verified model, or None if it must be prepared. A damaged one is removed."""
        return self._read(origin, read_model)

    def find_weights(self, origin: Origin) -> dict[str, Weight] | None:
        """As `find`, for the weights of a prepared model or those that `keep_weights` was given."""
        return self._read(origin, read_weights)

    def keep(self, model: PreparedModel, origin: Origin) -> PreparedModel:
        """Returns the model as later runs will map it. If that fails, warns and returns `model`."""
        with self._warning_of_failure():
            # Another process may have prepared it while this one was loading.
            if found := self.find(origin):
                return found
            with self._draft(origin, size_on_disk(model)) as draft:
                write_model(draft, model, origin)
                # Reading the weights back now would hold them in memory twice.
                if system.MOVES_OPEN_FILES:
                    return read_model(draft, origin, verify_weights=False)
            return read_model(self.path / origin.folder_name, origin, verify_weights=False)
        return model

    def keep_weights(self, weights: Mapping[str, Weight], origin: Origin) -> None:
        """Keeps weights that were slow to round, or warns. `keep` may later replace them."""
        with self._warning_of_failure(), self._draft(origin, file_size(weights)) as draft:
            write_folder(draft, weights, origin, {})

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        entries = []
        for folder in self.path.glob("*"):
            if _MODEL_NAME.fullmatch(folder.name):
                with suppress(FileNotFoundError):  # Another process has removed it.
                    size = sum(file.stat().st_size for file in folder.glob("*"))
                    entries.append(Entry(folder, _origin_of(folder), size, folder.stat().st_mtime))
        return sorted(entries, key=lambda entry: -entry.last_used)

    def remove(self, folder: Path) -> None:
        """Removes a model or a draft, or whatever has taken its name."""
        with suppress(FileNotFoundError):  # Another process is removing it too.
            if folder.is_dir() and not folder.is_symlink():
                system.remove_tree(folder)
            else:
                folder.unlink()

    def remove_drafts(self, idle_seconds: float) -> None:
        for draft in self.path.glob(f"{_DRAFT_PREFIX}*"):
            with suppress(OSError):
                last_write = max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
                if time.time() - last_write >= idle_seconds:
                    self.remove(draft)

    def _read(self, origin: Origin, read: Callable[[Path, Origin], T]) -> T | None:
        folder = self.path / origin.folder_name
        try:
            system.make_private(self.path)  # Or others could change the answers.
            self.remove_drafts(_DEAD_DRAFT_SECONDS)
            system.make_private(folder)  # It may date from a time when its parent was open to all.
            found = read(folder, origin)
        except DamagedFileError as error:
            warnings.warn(f"{error}; preparing the model again", stacklevel=1)
            with suppress(OSError):  # `keep` will report a folder that cannot be changed.
                self.remove(folder)
            return None
        except OSError as error:
            if system.is_out_of_memory(error):  # Preparing it again would take still more.
                raise MemoryError(f"cannot map the weights in {folder}") from error
            return None
        with suppress(OSError):  # A read-only folder still serves.
            os.utime(folder)
        return found

    @contextmanager
    def _draft(self, origin: Origin, size: int) -> Iterator[Path]:
        """An empty folder, which becomes the origin's, or is removed if the block raises."""
        self._create()
        self._remove_outdated()
        self._check_room(size)
        draft = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=self.path))
        try:
            yield draft
            self._publish(draft, self.path / origin.folder_name)
        finally:
            self.remove(draft)

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, DamagedFileError) as error:
            cause = getattr(error, "strerror", None) or error
            warnings.warn(
                f"cannot keep the prepared model in {self.path}, so each start is slow: {cause}",
                stacklevel=1,
            )

    def _publish(self, draft: Path, folder: Path) -> None:
        try:
            self.remove(folder)  # What is there is unusable, or no better than the draft.
            draft.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another process was quicker.
                raise

    def _remove_outdated(self) -> None:
        """Removes every model whose source has changed or gone, since no run can use it again."""
        for entry in self.entries():
            if entry.origin is None or entry.origin.now().folder_name != entry.path.name:
                with suppress(PermissionError):  # Windows keeps one that is still running.
                    self.remove(entry.path)

    def _create(self) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        system.make_private(self.path)

    def _check_room(self, size: int) -> None:
        disk = shutil.disk_usage(self.path)
        needed = size + min(size, _SPARE_BYTES)
        if disk.total and disk.free < needed:  # Some file systems report no size at all.
            raise OSError(errno.ENOSPC, f"it needs {needed / 1e6:,.0f} MB of free space")


def _origin_of(folder: Path) -> Origin | None:
    try:
        return read_manifest(folder)[0]
    except (OSError, DamagedFileError):
        return None
