"""Prefill: reading a prompt into a cache, a chunk at a time."""

from collections.abc import Callable, Sequence

import torch
import transformers
from transformers import PreTrainedModel

from foveal.hf.state import decoder_of

CHUNK = 512


def prefill(
    model: PreTrainedModel,
    ids: Sequence[int],
    cache: transformers.Cache,
    on_chunk: Callable[[int], None] = lambda done: None,
) -> None:
    """Adds `ids` to the cache, and reports how many are done after each chunk."""
    decoder = decoder_of(model)
    with torch.inference_mode():
        for start in range(0, len(ids), CHUNK):
            chunk = ids[start : start + CHUNK]
            decoder(input_ids=torch.tensor([chunk]), cache=cache, use_cache=True)
            on_chunk(start + len(chunk))
