"""What differs between Linux, macOS and Windows. native/system.h does the same for the kernels."""

import errno
import io
import mmap
import os
import stat
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# Windows neither renames, replaces nor removes a file that is open or mapped, nor its folder.
MOVES_OPEN_FILES = sys.platform != "win32"

_WINDOWS_DESCRIPTORS = 8192  # The C runtime's limit.
_WINDOWS_OUT_OF_MEMORY = (8, 1450, 1455)  # Of memory, of resources and of the paging file.
_WINDOWS_ESCAPES = 4  # ENABLE_VIRTUAL_TERMINAL_PROCESSING
_KILLED = 137  # What a shell reports for a process that the system has ended.


def make_private(folder: Path) -> None:
    """Refuses another user's folder, and closes ours to others. On Windows, does neither."""
    info = folder.stat()
    if sys.platform != "win32":
        if info.st_uid != os.getuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")
        if info.st_mode & 0o077:
            folder.chmod(stat.S_IMODE(info.st_mode) & 0o700)


def sync_file(path: Path) -> None:
    """Waits until a file is on the disk."""
    with path.open("r+b" if sys.platform == "win32" else "rb") as file:
        os.fsync(file.fileno())


def remove_tree(folder: Path) -> None:
    """Removes a folder with all its files, read-only ones too."""
    import shutil  # Slow to import, and few runs remove anything.

    if sys.platform == "win32":
        for path in folder.rglob("*"):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)


def native_file(descriptor: int) -> int:
    """What the kernels know an open file by."""
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(descriptor)
    return descriptor


def native_error(code: int) -> OSError:
    """The exception for a code that the kernels had from the system."""
    if sys.platform == "win32":
        import ctypes

        return ctypes.WinError(code)
    return OSError(code, os.strerror(code))


def descriptor_limit() -> int:
    """How many files this process may have open."""
    if sys.platform == "win32":
        return _WINDOWS_DESCRIPTORS
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def map_memory(size: int) -> mmap.mmap:
    """Fresh pages, which a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or getattr(error, "winerror", None) in _WINDOWS_OUT_OF_MEMORY
    )


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    elif sys.platform == "linux":  # Its getrusage also counts the parent's earlier peak.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def limit_memory(size: int) -> None:
    """Holds this process to `size` bytes. Past them its allocations fail, or it `crashed`."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS has the limit too, but counts only a heap that none uses.
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = size if hard == resource.RLIM_INFINITY else min(size, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    else:
        _watch_memory(size)


def _watch_memory(size: int) -> None:
    import threading

    import psutil

    process = psutil.Process()

    def watch() -> None:
        while process.memory_info().rss <= size:
            time.sleep(0.02)
        os._exit(_KILLED)

    threading.Thread(target=watch, daemon=True).start()


def crashed(returncode: int) -> bool:
    """Whether a child was ended by a signal, by a Windows exception or by `limit_memory`."""
    return not 0 <= returncode < _KILLED


def stderr_has_room() -> bool:
    """False if a write would wait for a reader. Windows cannot tell."""
    if sys.platform == "win32":
        return True
    import select

    return bool(select.select([], [sys.stderr], [], 0)[1])


def prepare_output() -> None:
    """Makes Windows write UTF-8 to pipes and files, and its consoles obey escape sequences."""
    if sys.platform == "win32":
        import ctypes

        for stream in (sys.stdout, sys.stderr):
            if not isinstance(stream, io.TextIOWrapper):
                continue
            if stream.isatty():
                console, mode = ctypes.c_void_p(native_file(stream.fileno())), ctypes.c_ulong()
                if ctypes.windll.kernel32.GetConsoleMode(console, ctypes.byref(mode)):
                    ctypes.windll.kernel32.SetConsoleMode(console, mode.value | _WINDOWS_ESCAPES)
            elif "PYTHONIOENCODING" not in os.environ:
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def is_broken_pipe(error: BaseException) -> bool:
    """Whether the reader of a pipe has left. Windows calls that an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        is_from_a_write = error.filename is None and not getattr(error, "winerror", None)
        return is_from_a_write and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def expand_wildcards(paths: Sequence[str]) -> list[str]:
    """Does for a command's files what shells do everywhere but on Windows."""
    if sys.platform != "win32":
        return list(paths)
    from glob import glob

    def matches(path: str) -> list[str]:
        pattern = os.path.expanduser(path)  # noqa: PTH111 (never raises)
        # Names there may hold brackets, but never * or ?.
        return sorted(glob(pattern.replace("[", "[[]"))) or [path]  # noqa: PTH207 (any root)

    return [match for path in paths for match in matches(path)]
