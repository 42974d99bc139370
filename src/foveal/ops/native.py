"""Loads the C++ kernels, hands them PyTorch's threads, and describes tensors to them."""

import ctypes
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor

from foveal import _native as lib
from foveal.errors import FovealError

__all__ = ["address", "as_rows", "lib", "view"]


def _borrow_threads() -> None:
    folder = Path(torch.__file__).parent / "lib"
    try:
        # Already loaded, so this only finds it.
        libtorch = ctypes.CDLL(str(next(folder.glob("libtorch_cpu.*"), "libtorch_cpu.so")))
        functions = (libtorch.torch_parallel_for, libtorch.torch_get_num_threads)
    except (OSError, AttributeError) as error:
        warnings.warn(
            f"Foveal cannot reach PyTorch's threads and will use one core: {error}", stacklevel=1
        )
        return
    lib.borrow_threads(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as the kernels read it: float32, with the last axis contiguous."""
    if tensor.dtype != torch.float32 or tensor.is_neg():
        tensor = tensor.float().resolve_neg()
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def view(rows: Tensor) -> tuple[int, int, int, int, int, int]:
    """Describes the result of `as_rows`, [batch, heads, tokens, dim], which must stay alive."""
    _, heads, tokens, _ = rows.shape
    batch_stride, head_stride, token_stride, _ = rows.stride()
    return rows.data_ptr(), heads, tokens, batch_stride, head_stride, token_stride


def address(tensor: Tensor | None) -> int:
    """The address of a contiguous tensor, or null."""
    return 0 if tensor is None else tensor.data_ptr()


_borrow_threads()
if _name := os.environ.get("FOVEAL_KERNEL"):
    try:
        lib.use_kernel(_name)
    except ValueError as _error:
        raise FovealError(f"FOVEAL_KERNEL: {_error}") from None
