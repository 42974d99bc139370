"""How many bytes a model and its cache hold, and how many a decoding step reads."""

from typing import Any

from torch import Tensor, nn

from foveal.hf.layers import IndexLayer
from foveal.hf.state import decoder_of, state_of
from foveal.ops.storage import BLOCK, blocks_for


def weight_bytes_per_token(model: Any) -> float:
    """All weights but the embedding table, of which one row is read, and the idle experts."""
    config = decoder_of(model).config
    top_k = getattr(config, "num_experts_per_tok", None)
    embedding = model.get_input_embeddings()
    total = 0.0
    for name, module in model.named_modules():
        if module is embedding:
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            stacked = top_k and name.endswith(".experts")
            total += tensor.nbytes * (top_k / len(tensor) if top_k and stacked else 1)
    return total


def index_bytes_read(model: nn.Module) -> int:
    state = state_of(decoder_of(model))
    return 0 if state is None else state.tally.bytes_read


def exact_path_bytes(cache: Any) -> int:
    """The keys and values of the layers that have no index."""
    layers = (layer for layer in cache.layers if not isinstance(layer, IndexLayer))
    tensors = (getattr(layer, part, None) for layer in layers for part in ("keys", "values"))
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def cache_bytes(cache: Any) -> int:
    total = exact_path_bytes(cache)
    for layer in cache.layers:
        if isinstance(layer, IndexLayer) and layer.index is not None:
            storage, length = layer.index._storage, len(layer.index)
            total += storage.rows[: blocks_for(length)].nbytes
            total += storage.codes[: length // BLOCK].nbytes
    return total
