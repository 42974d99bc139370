"""A pytest plugin that spares the tests most of the time in the collector and in page faults."""

import atexit
import ctypes
import gc
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

gc.disable()  # Imports leave little garbage. Set here, since conftest.py itself imports torch.
atexit.register(gc.unfreeze)  # Or extension modules would report leaks.
if platform.libc_ver()[0] == "glibc":
    # Reuse freed tensors' pages. Child processes, which measure memory, keep the defaults.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)

_process, _thaw_at = psutil.Process(), 2e9


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_logfinish():
    """Loading a model runs a full collection, which would walk all that earlier tests have left."""
    global _thaw_at
    if (resident := _process.memory_info().rss) > _thaw_at:
        gc.unfreeze()  # Fixtures that have ended since they were frozen may hold real models.
        _thaw_at = 1.5 * resident
    gc.collect()
    gc.freeze()
