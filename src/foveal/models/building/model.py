"""Builds a whole model, or its decoder alone."""

from collections.abc import Mapping
from typing import NamedTuple

from foveal.cache.layer import LayerSpec
from foveal.host.native import lib
from foveal.host.weights import Weight
from foveal.models.blueprint import Attention, Block, Blueprint
from foveal.models.building.feed_forward import build_feed_forward
from foveal.models.building.mixers import BuiltMixer, build_mixer
from foveal.models.building.scope import Scope, Supplier
from foveal.models.config import Config, UnsupportedError, size_in
from foveal.models.families import blueprint_of
from foveal.models.rope import rope_names


class Built(NamedTuple):
    """The weights must outlive it."""

    model: lib.Model
    blueprint: Blueprint
    caches: list[LayerSpec]  # One for each block.


def build_model(config: Config, weights: Mapping[str, Weight]) -> Built:
    """From token ids to logits."""
    return _build(config, weights, {}, size_in(config, "vocab_size"))


def build_decoder(
    config: Config, weights: Mapping[str, Weight], suppliers: Mapping[str, Supplier]
) -> Built:
    """From scaled embeddings to normalised hidden states."""
    return _build(config, weights, suppliers, None)


def _build(
    config: Config,
    weights: Mapping[str, Weight],
    suppliers: Mapping[str, Supplier],
    vocab_size: int | None,
) -> Built:
    blueprint, hidden_size = blueprint_of(config), size_in(config, "hidden_size")
    root = Scope(blueprint, hidden_size, weights, suppliers)
    decoder, embedding, head = root["model"], None, None
    if vocab_size:
        table = decoder.matrix("embed_tokens", vocab_size, hidden_size)
        embedding = lib.Embedding(table, blueprint.embedding_multiplier)
        matrix = root.matrix("lm_head", vocab_size, hidden_size)
        head = lib.Head(matrix, blueprint.logits_divisor, blueprint.logits_softcap)

    blocks, caches, ropes = [], [], rope_names(config)
    for number, block in enumerate(blueprint.blocks):
        _check_source(blueprint, number)
        layer = decoder[f"layers.{number}"]
        mixer = build_mixer(layer, block, ropes)
        blocks.append(_block(layer, block, mixer))
        caches.append(mixer.cache)
    model = lib.Model(
        embedding=embedding,
        layer_embedding=_layer_embedding(decoder, vocab_size),
        blocks=blocks,
        final_norm=decoder.norm(blueprint.final_norm),
        head=head,
        has_output_stream=blueprint.has_output_stream,
    )
    if unused := weights.keys() - root.used:
        raise UnsupportedError(f"the blocks have no place for {min(unused)}")
    return Built(model, blueprint, caches)


def _block(layer: Scope, block: Block, mixer: BuiltMixer) -> lib.Block:
    layer_input = None
    if (part := block.layer_input) and (embedding := layer.blueprint.layer_embedding):
        layer_input = lib.LayerInput(
            gate=layer.matrix(part.gate, embedding.size, layer.hidden_size),
            output=layer.matrix(part.output, layer.hidden_size, embedding.size),
            activation=part.activation.describe(),
            norm=layer.norm(part.norm),
        )
    return lib.Block(
        input_norm=layer.optional_norm(block.input_norm),
        mixer=mixer.mixer,
        output=mixer.output,
        mixer_output_norm=layer.optional_norm(block.mixer_output_norm),
        feed_forward=[build_feed_forward(layer, mlp) for mlp in block.feed_forward],
        feed_forward_output_norm=layer.optional_norm(block.feed_forward_output_norm),
        residual_scale=layer.blueprint.residual_multiplier,
        layer_input=layer_input,
        output_scale=layer.vector(block.output_scale, 1),
    )


def _layer_embedding(decoder: Scope, vocab_size: int | None) -> lib.LayerEmbedding | None:
    if (part := decoder.blueprint.layer_embedding) is None:
        return None
    size, table = part.size * len(decoder.blueprint.blocks), None
    if vocab_size:
        table = lib.Embedding(decoder.matrix(part.table, vocab_size, size), part.size**0.5)
    return lib.LayerEmbedding(
        table=table,
        projection=decoder.matrix(part.projection, size, decoder.hidden_size),
        projection_scale=decoder.hidden_size**-0.5,
        norm=decoder.norm(part.norm, part.size),
    )


def _check_source(blueprint: Blueprint, number: int) -> None:
    """A window holds only what its own layer can see, so a layer that reads it must see no more."""
    mixer = blueprint.blocks[number].mixer
    if isinstance(mixer, Attention) and mixer.source is not None:
        source = blueprint.blocks[mixer.source].mixer if 0 <= mixer.source < number else None
        if not isinstance(source, Attention) or source.window != mixer.window:
            raise UnsupportedError(f"layer {number} cannot share the keys of layer {mixer.source}")
