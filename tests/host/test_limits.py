import sys
from types import SimpleNamespace

import psutil
import pytest

from foveal.host import limits

V1, V2 = "5:cpu:/a\n4:memory:/a/b\n0::/", "0::/a/b"


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, (100, 150)),
        (V2, {"a/b/memory.max": "max", "a/memory.max": 40, "other/memory.max": 1}, (40, 90)),
        (V2, {"a/b/memory.max": 40, "a/b/memory.swap.max": 0}, (40, 40)),
        ("0::/", {"memory.max": 400}, (100, 150)),
        (
            V1,
            {"memory/memory.limit_in_bytes": 30, "memory/memory.memsw.limit_in_bytes": 60},
            (30, 60),
        ),
    ],
)
def test_a_container_lowers_the_limits(tmp_path, monkeypatch, groups, files, expected):
    for name, value in {"self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=50))
    assert limits.memory_limits() == limits.MemoryLimits(*expected)
