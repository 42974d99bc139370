"""The most memory that this process could get, were it alone on its machine or in its container."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class MemoryLimits:
    resident: int  # Beyond this, pages go back and forth to the disk.
    total: float  # With swap. Beyond this, the process is killed. Infinite where swap grows.


def memory_limits() -> MemoryLimits:
    memory = int(psutil.virtual_memory().total)
    if sys.platform != "linux":
        return MemoryLimits(memory, math.inf)
    memory = min([memory, *_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")])
    swap = min([int(psutil.swap_memory().total), *_limits("", "memory.swap.max")])
    both = min([memory + swap, *_limits("memory", "memory.memsw.limit_in_bytes")])
    return MemoryLimits(memory, both)


def _limits(controller: str, file: str) -> Iterator[int]:
    """Of this process's cgroup and those above it. Version 2 has no controllers' names."""
    with suppress(OSError, ValueError):
        for line in (_PROC / "self/cgroup").read_text("utf-8").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                # A container often has its own group mounted as the root, under its outer name.
                group = PurePosixPath(path.lstrip("/"))
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):  # No such file, or "max".
                        yield int((_CGROUPS / controller / folder / file).read_text("ascii"))
