"""Finds the modules that a conversion has put in place of a model's attention."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from foveal.hf.state import decoder_of
from foveal.models.converted import ConvertedLayer

NAME = "foveal_mixers"  # A converted model's entry in transformers' attention and mask registries.
OUTPUTS_KEY = "foveal_outputs"  # A call's keyword: for how many last tokens outputs are wanted.
STREAM_HOOKS = 4  # How many hooks add a second stream to a model.


class NativeParts(NamedTuple):
    mixer: ConvertedLayer
    heads: nn.Module  # It has the children of the attention that it replaces, and a `scale`.
    tensors: dict[str, Tensor]  # The rest, named as models/building/mixers.py reads them.


class Slot(nn.Module, ABC):
    """Stands where a block's attention stood, and runs `layer` instead."""

    layer: nn.Module
    # Whether outputs come from a second stream of hidden states, which follows the first along
    # the token axis and holds only the tokens that `OUTPUTS_KEY` asks for.
    two_streams: bool

    @abstractmethod
    def prepare(self, cache: transformers.Cache) -> Any:
        """Gives an empty cache the kind of layer that this slot needs, and returns that layer."""

    @abstractmethod
    def native_parts(self) -> NativeParts:
        """Raises `UnsupportedError` if no native block computes what the layer does."""


def slots_of(decoder: nn.Module) -> list[Slot]:
    """One slot a block if the model is converted, and otherwise none."""
    found = (getattr(block, "self_attn", None) for block in getattr(decoder, "layers", ()))
    return [slot for slot in found if isinstance(slot, Slot)]


def has_two_streams(model: nn.Module) -> bool:
    return any(slot.two_streams for slot in slots_of(decoder_of(model)))


def only_filling(decoder: nn.Module) -> dict[str, int]:
    """Keywords for a call that only fills the cache, so that a second stream takes one token."""
    return {OUTPUTS_KEY: 1} if slots_of(decoder) else {}
