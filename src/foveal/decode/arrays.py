"""Converts and checks numbers that users and their scorers give as lists, arrays or tensors."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.errors import FovealError

Floats = NDArray[np.float64]


def as_floats(name: str, values: Any) -> Floats:
    """A finite float64 copy."""
    try:
        array = np.array(_listed(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FovealError(f"{name} must be numbers, in rows of one length: {error}") from error
    if not np.isfinite(array).all():
        raise FovealError(f"{name} must be finite numbers, without NaN, None or infinity")
    return array


def one_each(name: str, values: Any, count: int) -> Floats:
    """Checks that a scorer or judge returned one number for each of `count` texts: [count]."""
    array = as_floats(f"the {name}'s results", values)
    if array.shape not in ((count,), (count, 1)):
        raise FovealError(
            f"the {name} gets lists of {count} texts and must return {count} numbers, "
            f"not an array of shape {list(array.shape)}"
        )
    return array.reshape(count)


def _listed(values: Any) -> Any:
    # NumPy cannot read a tensor that is on a GPU, is bfloat16 or has a gradient.
    if (torch := sys.modules.get("torch")) and isinstance(values, torch.Tensor):
        return values.tolist()
    return [_listed(value) for value in values] if isinstance(values, (list, tuple)) else values
