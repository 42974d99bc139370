"""What a family's file provides."""

from collections.abc import Callable
from dataclasses import dataclass

from foveal.models.blueprint import Blueprint
from foveal.models.config import Config


@dataclass(frozen=True)
class Family:
    blueprint: Callable[[Config], Blueprint]
    # The config's options that it follows, beyond the common ones: by reading them, or because they
    # only decide which tensors there are and their shapes. Any other sends a model to transformers.
    fields: tuple[str, ...]
