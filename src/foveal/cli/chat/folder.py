"""Where chats are saved. They are the user's data, so they lie outside the cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_data_path

from foveal.cli.chat.saved import SavedChat, decode
from foveal.cli.wording import suggestion
from foveal.errors import FovealError
from foveal.system import make_private

SUFFIX = ".json"
_NAME = re.compile(r"\w[\w .+-]{0,59}")  # In UTF-8, within any file system's 255 bytes.
_MAX_BYTES = 256 * 10**6
_LOCK = ".foveal-chats.lock"
_LOCK_SECONDS = 10  # Another process holds it for one write.


def chats_folder() -> Path:
    root = os.environ.get("FOVEAL_DATA_DIR") or user_data_path("foveal", False)
    return _absolute(root) / "chats"


def path_of(name: str) -> Path:
    """The file that a name stands for. A name with a folder or the suffix is a path itself."""
    if "/" in name or os.sep in name or name.endswith(SUFFIX):
        return _absolute(name)
    if not _NAME.fullmatch(name):
        raise FovealError(
            f"{name!r} cannot name a chat; use up to 60 letters, digits, spaces and . + - _"
        )
    return chats_folder() / f"{name}{SUFFIX}"


def name_of(path: Path) -> str:
    is_named = path.parent == chats_folder() and path.suffix == SUFFIX
    return path.stem if is_named and _NAME.fullmatch(path.stem) else str(path)


def saved_paths() -> list[Path]:
    """The newest first."""
    times = {}
    with explained("list", chats_folder()):
        for path in chats_folder().glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
    return sorted(times, key=lambda path: -times[path])


def latest() -> Path:
    for path in saved_paths():
        return path
    raise FovealError(f"there is no chat to continue in {chats_folder()}")


def find(name: str) -> Path:
    path = path_of(name)
    if os.path.lexists(path):
        return path
    if path.parent != chats_folder():
        raise FovealError(f"{name}: no such file")
    hint = suggestion(name, map(name_of, saved_paths())) or "`foveal chats` lists them"
    raise FovealError(f"no chat is saved as {name}; {hint}")


def content_of(path: Path) -> bytes:
    with explained("read", path):
        if path.stat().st_size > _MAX_BYTES or not path.is_file():
            raise FovealError(f"{path} is not a saved chat")
        return path.read_bytes()


def load(path: Path) -> SavedChat:
    return decode(path, content_of(path))


def delete(path: Path) -> None:
    """Outside the folder, it removes only a file that opens as a chat."""
    if Path(os.path.realpath(path.parent)) != Path(os.path.realpath(chats_folder())):
        load(path)
    with explained("delete", path):
        path.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes from saving to `path`. Makes the chats' folder, if it lies there."""
    from filelock import FileLock, SoftFileLock, Timeout

    folder = path.parent
    with explained("save in", folder):
        if is_ours := folder == chats_folder():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            make_private(folder)
        elif not folder.is_dir():
            raise FovealError(f"cannot write {path}: name a file in a folder that exists")
        # The soft kind leaves no file in a folder of the user's.
        lock = (FileLock if is_ours else SoftFileLock)(folder / _LOCK, _LOCK_SECONDS, mode=0o600)
        try:
            held = lock.acquire()
        except Timeout:
            raise FovealError(f"cannot save: another process holds {folder / _LOCK}") from None
    with held:
        yield


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FovealError(f"cannot {action} {path}: {error.strerror}") from error


def _absolute(path: str | Path) -> Path:
    if "\0" in str(path):
        raise FovealError(f"{path!r} is not a path")
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
