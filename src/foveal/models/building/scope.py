"""A module's place among a model's weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foveal.host.native import lib
from foveal.host.weights import Weight
from foveal.models.blueprint import Blueprint
from foveal.models.config import UnsupportedError

NORM_LANES = 8  # Norms take this many channels at a time.


class Supplier(NamedTuple):
    """A layer's experts that are not all in memory."""

    experts: list[lib.Expert]  # Their shapes and formats, with null addresses.
    supply: Callable[[lib.Mixture], None]  # Brings those that a call needs, and runs them.


@dataclass(frozen=True)
class Scope:
    """Finds weights by their names within `path`, and notes in `used` which were asked for."""

    blueprint: Blueprint
    hidden_size: int
    weights: Mapping[str, Weight]
    suppliers: Mapping[str, Supplier]  # For the mixtures whose experts are not among the weights.
    path: str = ""
    used: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> "Scope":
        return replace(self, path=self.full(name))

    def full(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def has(self, name: str) -> bool:
        return self.full(name) in self.weights

    def weight(self, name: str, *shape: int | None) -> Weight:
        """None stands for any size."""
        name = self.full(name)
        if (weight := self.weights.get(name)) is None:
            raise UnsupportedError(f"{name} is missing")
        sizes = zip(shape, weight.shape, strict=False)
        if len(shape) != len(weight.shape) or any(a not in (None, b) for a, b in sizes):
            wanted = [size or "any" for size in shape]
            raise UnsupportedError(f"{name} is {list(weight.shape)}, but the config says {wanted}")
        self.used.add(name)
        return weight

    def vector(self, name: str | None, size: int) -> int:
        """The address of a vector, which only float32 can hold. Without a name, null."""
        return self.weight(name, size).address if name else 0

    def bias(self, module: str, size: int) -> int:
        """The address of a module's bias, or null if it has none."""
        return self.vector(f"{module}.bias" if self.has(f"{module}.bias") else None, size)

    def matrix(self, module: str, outputs: int | None, inputs: int | None) -> lib.Matrix:
        weight = self.weight(f"{module}.weight", outputs, inputs)
        return weight.matrix(self.bias(module, weight.shape[0]))

    def norm(self, module: str, size: int | None = None) -> lib.Norm:
        return self.norm_with(f"{module}.weight", size, self.blueprint.gain_offset)

    def optional_norm(self, module: str | None, size: int | None = None) -> lib.Norm | None:
        return self.norm(module, size) if module else None

    def norm_with(self, gains: str | None, size: int | None, offset: float) -> lib.Norm:
        """A norm whose gains are that vector, if any, plus `offset`."""
        size = size or self.hidden_size
        check_multiple(f"the size of {self.full(gains or 'norm')}", size, NORM_LANES)
        return lib.Norm(self.vector(gains, size), size, self.blueprint.norm_epsilon, offset)


def check_multiple(what: str, size: int, unit: int) -> None:
    if size % unit:
        raise UnsupportedError(f"{what} is {size}, which is not a multiple of {unit}")
