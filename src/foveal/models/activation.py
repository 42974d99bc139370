"""How a gated MLP combines its gate with its other input."""

import math
from dataclasses import dataclass

from foveal.host.native import lib
from foveal.models.config import UnsupportedError


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(slope * g + cubic * g³) * (u + shift), for a gate g and an input u.

    Both are first capped at `limit`, and u also from below at `-limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    def describe(self) -> lib.Activation:
        return lib.Activation(self.slope, self.cubic, self.limit, self.shift)


SILU = Activation()
# (1 + tanh(x)) / 2 is sigmoid(2x).
TANH_GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))

_BY_NAME = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": TANH_GELU, "gelu_new": TANH_GELU}


def activation_named(name: object) -> Activation:
    """By its name in a transformers config."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise UnsupportedError(f"the activation is {name}, not SiLU or tanh GELU")
    return _BY_NAME[name]
