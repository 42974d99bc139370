"""Chooses the back end for a device. docs/backends.md lists them."""

import os
import warnings

import torch

from foveal.errors import FovealError
from foveal.ops.backends.cpu import CpuStorage
from foveal.ops.backends.sdpa import SdpaStorage
from foveal.ops.native import lib
from foveal.ops.storage import Storage

TRITON_MAX_HEAD_DIM = 256  # A block of wider rows would not fit in a GPU's registers.
TRITON_MIN_CAPABILITY = (8, 0)  # Below it, Triton cannot compile the int8 products.


def why_no_kernels(device: torch.device, head_dim: int = 1) -> str | None:
    """Why attention on this device would be PyTorch's exact one, or None."""
    if _wants_triton(device):
        if head_dim > TRITON_MAX_HEAD_DIM:
            return f"the Triton kernels take heads of up to {TRITON_MAX_HEAD_DIM}, not {head_dim}"
        return None if device.type == "cpu" else _why_gpu_is_unfit(device)
    if device.type == "cuda":
        return f"the kernels for {device} are opt-in: set FOVEAL_TRITON=1"
    return None if device.type == "cpu" else f"there are no kernels for tensors on {device}"


def kernel_name(device: torch.device) -> str:
    if why_no_kernels(device):
        return "sdpa"
    return "triton" if _wants_triton(device) else lib.kernel()


def storage_class(device: torch.device, head_dim: int) -> type[Storage]:
    if reason := why_no_kernels(device, head_dim):
        warnings.warn(f"Foveal is using exact attention: {reason}", stacklevel=1)
        return SdpaStorage
    if not _wants_triton(device):
        return CpuStorage
    try:
        from foveal.ops.backends.gpu import TritonStorage
    except ImportError as error:
        raise FovealError(f"FOVEAL_TRITON needs Triton: install the gpu extra ({error})") from error
    return TritonStorage


def _why_gpu_is_unfit(device: torch.device) -> str | None:
    if torch.version.hip:  # ROCm's devices are called "cuda" too.
        return f"the Triton kernels are for NVIDIA GPUs, and {device} is AMD's"
    if (capability := torch.cuda.get_device_capability(device)) < TRITON_MIN_CAPABILITY:
        least, own = ("{}.{}".format(*x) for x in (TRITON_MIN_CAPABILITY, capability))
        return f"the Triton kernels need compute capability {least}, and {device} has {own}"
    return None


def _wants_triton(device: torch.device) -> bool:
    setting = os.environ.get("FOVEAL_TRITON") or "0"
    if setting not in ("0", "1"):
        raise FovealError(f"FOVEAL_TRITON must be 0 or 1, not {setting!r}")
    return setting == "1" and (
        device.type == "cuda"
        or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
    )


def has_score_rules(device: torch.device) -> bool:
    """Whether the device's kernels take soft caps and attention sinks."""
    return kernel_name(device) == lib.kernel()
