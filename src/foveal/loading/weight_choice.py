"""What the `weights` argument means for a model."""

from typing import get_args

from foveal.errors import FovealError
from foveal.host.weights import ROUNDED_FORMATS
from foveal.loading.gguf.source import GgufSource
from foveal.settings import WeightChoice

AS_STORED = "gguf"  # Each matrix keeps the type that its GGUF file gives it.


def choose_weights(name: str, weights: str) -> str:
    """The weights that the model `name` runs with: a `WeightChoice`, or `AS_STORED`."""
    is_gguf = GgufSource.of(name) is not None
    if is_gguf and weights in (*ROUNDED_FORMATS, AS_STORED):
        return AS_STORED
    if weights not in get_args(WeightChoice):
        raise FovealError(f"weights must be 'rot8', 'int8', 'int4' or 'float32', not {weights!r}")
    if is_gguf and weights == "int4":
        raise FovealError(
            f"{name} is a GGUF model, whose weights are never rounded again; leave out int4 to "
            f"run them as they are stored, or give the original transformers model"
        )
    return weights
