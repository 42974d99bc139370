"""The plain config of a native model, as `hf/native/config.py` resolves it.

It is JSON, with transformers' names and no defaults left out. Besides the family's own fields it
has `model_type`, the `COMMON_FIELDS`, and:

layer_types, head_dims, kv_heads: one for each layer
sliding_window: of the layers whose type is "sliding_attention"; None if it can hide no key
converted_layers: only in a converted model, as `converted.py` reads them
ropes: by name, as `rope.py` reads them
"""

import math
from collections.abc import Mapping
from typing import Any

from foveal.errors import FovealError

Config = Mapping[str, Any]

COMMON_FIELDS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
ONE_ROPE = "all"  # The name of the frequencies in a model that has one set.


class UnsupportedError(FovealError):
    """The model holds something that the blocks would not reproduce."""


def size_in(config: Config, field: str) -> int:
    size = config.get(field)
    if type(size) is not int or size < 1:
        raise UnsupportedError(f"the config's {field} is {size!r}, not a positive integer")
    return size


def number_in(config: Config, field: str) -> float:
    number = config.get(field)
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise UnsupportedError(f"the config's {field} is {number!r}, not a finite number")
    return float(number)


def cap_in(config: Config, field: str) -> float:
    """A soft cap, or 0 for none."""
    if config.get(field) is None:
        return 0.0
    if (cap := number_in(config, field)) <= 0:
        raise UnsupportedError(f"the config's {field} is {cap}, not a positive number")
    return cap
