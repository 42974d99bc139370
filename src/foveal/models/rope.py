"""The RoPE frequencies of a resolved config.

Each of `config["ropes"]` holds `frequencies`, in radians a position for each pair of channels that
turns, and `attention_factor`. Under LongRoPE it also holds `long_frequencies`, for a span that
reaches `long_from` tokens.
"""

import numpy as np

from foveal.host.native import lib
from foveal.models.base import Floats
from foveal.models.config import Config, UnsupportedError, number_in, size_in


def rope_names(config: Config) -> list[str]:
    """In the order in which spans list the sets."""
    ropes = config.get("ropes")
    if not isinstance(ropes, dict):
        raise UnsupportedError("the config has no RoPE frequencies")
    return sorted(ropes)


class RopeSets:
    def __init__(self, config: Config) -> None:
        ropes = [config["ropes"][name] for name in rope_names(config)]
        switches = {size_in(rope, "long_from") for rope in ropes if "long_from" in rope}
        if len(switches) > 1:
            raise UnsupportedError("its layers change their RoPE frequencies at several lengths")
        self.long_from = switches.pop() if switches else None
        self._arrays: list[Floats] = []  # C++ holds their addresses.
        self._short = [self._rope(rope, "frequencies") for rope in ropes]
        self._long = [
            self._rope(rope, "long_frequencies") if "long_from" in rope else short
            for rope, short in zip(ropes, self._short, strict=True)
        ]

    def for_length(self, length: int) -> list[lib.Rope]:
        """The sets for a span that takes its cache to `length` tokens."""
        return self._short if self.long_from is None or length < self.long_from else self._long

    def _rope(self, rope: Config, field: str) -> lib.Rope:
        values = rope.get(field)
        is_list = isinstance(values, list) and all(isinstance(x, int | float) for x in values)
        if not is_list or len(rope[field]) != len(rope["frequencies"]):
            raise UnsupportedError(f"the config's RoPE {field} are not a number for each pair")
        self._arrays.append(array := np.array(values, np.float32))
        return lib.Rope(array.ctypes.data, len(array), number_in(rope, "attention_factor"))
