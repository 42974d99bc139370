"""Whether a command that names no file should read its standard input.

Reading whatever is not a terminal would eat the lines of a script's `while read` loop, and wait for
ever on a pipe that a parent program leaves open. So it is read only if it is this command's own.
"""

import os
import select
import stat
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from foveal.progress import Step


def has_own_input() -> bool:
    """Reads nothing. Warns of input that may have been meant for the command, and is left alone."""
    try:
        info = os.fstat(descriptor := sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):
        return False
    is_pipe = stat.S_ISFIFO(info.st_mode)
    if stat.S_ISSOCK(info.st_mode):  # As Node.js and ssh give. Nothing tells who is at its far end.
        _warn()
    if not is_pipe and not (stat.S_ISREG(info.st_mode) and info.st_size):
        return False
    held = _held_by_parent(info)
    is_own = held is not None and 0 not in held
    if is_pipe and sys.platform == "linux":
        # A program before this one in a pipeline may be slow to begin, but it will write or end.
        will_come = is_own and not held
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        with Step("Waiting for standard input"):
            events = dict(poll.poll(None if will_come else 0)).get(descriptor, 0)
        if events == select.POLLHUP:  # It ended empty.
            return False
        is_own &= bool(events)
    if not is_own:
        _warn()
    return is_own


def _warn() -> None:
    warnings.warn("standard input is not read; give - as the file to read it", stacklevel=1)


def _held_by_parent(file: os.stat_result) -> set[int] | None:
    """The descriptors at which the parent has the same file open. Only Linux tells."""
    try:
        links = list(Path(f"/proc/{os.getppid()}/fd").iterdir())
        os.readlink(links[0])  # noqa: PTH115 (some may be listed and not followed)
    except (OSError, IndexError):
        return None
    held = set()
    for link in links:
        with suppress(OSError):  # It has been closed since.
            if os.path.samestat(link.stat(), file):
                held.add(int(link.name))
    return held
