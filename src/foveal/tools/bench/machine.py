"""The line that says what a benchmark ran on."""

import platform
from importlib.metadata import version
from pathlib import Path

from foveal.host.native import lib
from foveal.host.threads import thread_count


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    cpu = next(names, None) or platform.processor() or platform.machine()
    threads = thread_count()
    return f"{cpu}, {threads} thread{'s' * (threads > 1)}, {lib.kernel()}, torch {version('torch')}"
