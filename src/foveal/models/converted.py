"""Puts a conversion's mixers in place of a family's attention.

The config's `converted_layers` has a `ConvertedLayer` for each layer.
"""

from dataclasses import replace
from typing import Literal, TypedDict

from foveal.models.blueprint import Attention, Block, Blueprint, GroupedDelta, Mixer, Recalling
from foveal.models.config import UnsupportedError

FIELD = "converted_layers"


class ConvertedLayer(TypedDict):
    kind: Literal["softmax", "two_streams", "recalling", "delta"]
    window: int | None
    first_tokens: int


def with_converted(blueprint: Blueprint, layers: list[ConvertedLayer]) -> Blueprint:
    pairs = zip(blueprint.blocks, layers, strict=True)
    blocks = [replace(block, mixer=_mixer(block, layer)) for block, layer in pairs]
    has_output_stream = any(layer["kind"] == "two_streams" for layer in layers)
    return replace(blueprint, blocks=blocks, has_output_stream=has_output_stream)


def _mixer(block: Block, layer: ConvertedLayer) -> Mixer:
    own = block.mixer
    if not isinstance(own, Attention) or own.window or own.source is not None or own.is_gated:
        raise UnsupportedError("only plain attention can be converted")
    attention = replace(own, window=layer["window"], first_tokens=layer["first_tokens"])
    if layer["kind"] == "recalling":
        return Recalling(attention)
    return GroupedDelta(attention) if layer["kind"] == "delta" else attention
