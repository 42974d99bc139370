"""Says beforehand that a download or a load will not fit, and what would.

It refuses only what the system would have to kill: private memory beyond all that there is, swap
included. What would page, or probably be killed, gets a warning.
"""

import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foveal.host.limits import memory_limits
from foveal.loading.names import RECOMMENDED, Recommended
from foveal.loading.source import NoRoomError
from foveal.settings import format_size

# docs/managing.md compares the estimates with measured peaks.
_LEAST_OVERHEAD = 250 * 10**6  # What importing torch and transformers leaves private, at least.


@dataclass(frozen=True)
class _Format:
    least_bits: float
    usual_bits: float
    overhead: float  # The rest of a first run's peak, in bytes.


_FORMATS = {
    "rot8": _Format(8.125, 8.125, 0.65e9),
    "int8": _Format(8.5, 8.5, 0.65e9),
    "int4": _Format(4.5, 4.9, 1.3e9),
    "float32": _Format(32, 32, 0.65e9),
}


def first_run_peak(parameters: float, weights: str) -> int:
    """The usual peak of resident memory, in bytes, while a checkpoint is loaded and prepared."""
    form = _FORMATS[weights]
    return int(parameters * form.usual_bits / 8 + form.overhead)


def is_plainly_small(file_bytes: int) -> bool:
    """Whether files fit however they load, even at 2 bits a weight. Spares counting weights."""
    return first_run_peak(4 * file_bytes, "float32") <= memory_limits().resident


def check_first_run(name: str, parameters: int, weights: str, may_stay_mapped: bool) -> None:
    """may_stay_mapped: whether the weights may be used as they lie in the checkpoint's files"""
    least = 0 if may_stay_mapped else int(parameters * _FORMATS[weights].least_bits / 8)
    narrower = {x: first_run_peak(parameters, x) for x in ("rot8", "int4")}
    usual = first_run_peak(parameters, weights)
    _check_load(f"{name} in {weights}", least, usual, narrower, weights)


def check_gguf(name: str, file_bytes: int) -> None:
    """Preparing copies a GGUF's tensors, which are nearly all of the file, into memory."""
    _check_load(name, int(0.9 * file_bytes), file_bytes + first_run_peak(0, "rot8"), {}, "rot8")


def _check_load(what: str, least: int, usual: int, narrower: dict[str, int], weights: str) -> None:
    """weights: those in which a smaller model would load"""
    limits = memory_limits()
    if usual <= limits.resident:
        return
    ways = [
        f"--weights {x} (about {format_size(size)})"
        for x, size in narrower.items()
        if size <= limits.resident
    ]
    ways = ways[:1] + _smaller(lambda x: first_run_peak(x.parameters, weights) <= limits.resident)
    message = (
        f"loading {what} takes about {format_size(usual)} of memory, and there is only "
        f"{format_size(limits.resident)} here; {_advice(ways, 'more memory')}"
    )
    if least + _LEAST_OVERHEAD > limits.total:
        raise NoRoomError(message)
    warnings.warn(message, stacklevel=1)


def check_disk(name: str, size: int, folder: Path) -> None:
    """For a download of `size` bytes into `folder`, which need not exist yet."""
    existing = next(filter(os.path.isdir, (folder, *folder.parents)))
    disk = shutil.disk_usage(existing)
    if disk.total and size > disk.free:  # Some file systems report no size at all.
        ways = _smaller(lambda model: model.download_bytes <= disk.free)
        raise NoRoomError(
            f"downloading {name} takes {format_size(size)}, and the disk of {folder} has "
            f"{format_size(disk.free)} free; {_advice(ways, 'more space')}, or set HF_HUB_CACHE"
        )


def _smaller(fits: Callable[[Recommended], bool]) -> list[str]:
    """The best recommended model that fits, if any does. `pull` and Python have no --model."""
    return [f"the model {model.short_name}" for model in RECOMMENDED if fits(model)][:1]


def _advice(ways: list[str], lacking: str) -> str:
    return f"{' or '.join(ways)} would fit" if ways else f"find {lacking}"
