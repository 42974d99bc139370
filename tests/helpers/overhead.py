"""A pytest plugin that spares the tests most of the time in the collector and in page faults."""

import atexit
import ctypes
import gc
import platform
import resource

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

gc.disable()  # Imports leave little garbage. Set here, since conftest.py itself imports torch.
atexit.register(gc.unfreeze)  # Or extension modules would report leaks.
if platform.libc_ver()[0] == "glibc":
    # Reuse freed tensors' pages. Child processes, which measure memory, keep the defaults.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)

_peak_at_thaw = 0


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_logfinish():
    """Loading a model runs a full collection, which would walk all that earlier tests have left."""
    global _peak_at_thaw
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if 0 < 2 * _peak_at_thaw < peak:  # Frozen fixtures that have ended may hold real models.
        gc.unfreeze()
        _peak_at_thaw = peak
    _peak_at_thaw = _peak_at_thaw or peak
    gc.collect()
    gc.freeze()
