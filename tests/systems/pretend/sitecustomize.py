"""Makes Linux look to Foveal's modules like the system that PRETEND_PLATFORM names.

Python runs this at its start, in child processes too. Other libraries still see Linux.
"""

import builtins
import errno
import fcntl
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

PLATFORM = os.environ["PRETEND_PLATFORM"]
WINDOWS = PLATFORM == "win32"
NO_MODULES = {"fcntl", "grp", "pwd", "resource", "termios", "tty"} if WINDOWS else set()
NO_NAMES = {"os": "posix_f.*|sched_.*|fdatasync|preadv|O_TMPFILE", "mmap": "MADV_.*"}
if WINDOWS:
    NO_NAMES["os"] += "|pread|pwritev?|get(e?[ug]id)|f?chown|fchmod|fork|killpg|sysconf|uname"
    NO_NAMES["os"] += "|statvfs|register_at_fork|O_(DIRECTORY|NOFOLLOW|NONBLOCK|CLOEXEC)"
    NO_NAMES["mmap"] += "|MAP_.*|PROT_.*"
    NO_NAMES["signal"] = "SIG(KILL|HUP|PIPE|ALRM|WINCH|QUIT|TSTP|USR.)|alarm|setitimer|pthread_.*"
    NO_NAMES["select"] = "select|poll"  # The first is there, but takes only sockets.
    NO_NAMES["ctypes"] = "CDLL"  # Only to keep CDLL(None) out.


class Lacking:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if re.fullmatch(NO_NAMES.get(self._module.__name__, ""), name):
            raise AttributeError(f"{PLATFORM} has no {self._module.__name__}.{name}")
        is_platform = (self._module, name) == (sys, "platform")
        return PLATFORM if is_platform else getattr(self._module, name)


def pretending_import(name, scope=None, *rest, real=builtins.__import__, **keywords):
    if not (scope or {}).get("__package__") or not scope["__package__"].startswith("foveal"):
        return real(name, scope, *rest, **keywords)
    if name in NO_MODULES:
        raise ModuleNotFoundError(f"{PLATFORM} has no {name}", name=name)
    if name == "msvcrt" and WINDOWS:
        return SimpleNamespace(get_osfhandle=int)
    module = real(name, scope, *rest, **keywords)
    return Lacking(module) if name in {"sys", *NO_NAMES} else module


def files_in_use():
    maps = re.findall(r" (/.*)", Path("/proc/self/maps").read_text())
    opened = [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    return [*map(Path, maps), *(path for path in opened if not path.is_dir())]


def refuse_as_windows(event, arguments):
    """Files that are open or mapped stay where they are, and read-only ones are not removed."""
    if event in ("os.rename", "os.remove"):
        names, folders = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        for name, folder in zip(names, folders, strict=True):
            base = Path(f"/proc/self/fd/{folder}" if folder >= 0 else "")
            path = (base / os.fsdecode(name)).resolve()
            if path.suffix == ".lock" or sys._getframe(1).f_globals["__name__"] == "tempfile":
                continue  # These libraries have other code for Windows.
            read_only = event == "os.remove" and path.exists() and not path.stat().st_mode & 0o200
            if read_only or any(file.is_relative_to(path) for file in files_in_use()):
                raise PermissionError(errno.EACCES, "Access is denied", str(path))


def fsync_as_windows(descriptor, real=os.fsync):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    real(descriptor)


builtins.__import__ = pretending_import
if WINDOWS:
    os.fsync = fsync_as_windows
    sys.addaudithook(refuse_as_windows)
    sys.stdout.reconfigure(encoding="cp1252")
