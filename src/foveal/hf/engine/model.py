"""A transformers model as the engine's `Model`, for families that are not native."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from foveal.cache.base import RECENT_SNAPSHOTS
from foveal.hf.budget import check_budget
from foveal.hf.caching.continuing import continues_in_chunks, takes_positions
from foveal.hf.caching.sizes import Footprint
from foveal.hf.engine.cache import TransformersCache
from foveal.hf.hooks.layer_inputs import with_layer_inputs
from foveal.hf.hooks.slots import only_filling
from foveal.hf.identity import fingerprint, identify
from foveal.hf.packed.modules import weight_format
from foveal.hf.rotary import LongRope, scalings_of
from foveal.hf.state import decoder_of, enabled_state, state_of
from foveal.host.stats import AttentionStats
from foveal.models.base import Floats, ModelTraits, Span

_TOKEN_BY_TOKEN = (
    "transformers continues this model's state one token at a time only, so reading is slow"
)


class TransformersModel:
    """Runs one span at a time. `module` is the transformers model, which nobody may edit.

    If it is not enabled, it runs unmodified, as a baseline, and has no fingerprint.
    """

    def __init__(self, module: PreTrainedModel) -> None:
        self.module, self._decoder = module, decoder_of(module)
        state = state_of(self._decoder)
        self._takes_positions = takes_positions(module)
        is_all_indexed = state is not None and not any(state.reasons)
        self._in_chunks = is_all_indexed or continues_in_chunks(module)
        if not self._in_chunks:
            warnings.warn(_TOKEN_BY_TOKEN, stacklevel=1)
        self.stats = state.stats if state else AttentionStats()
        limits = [x.limit for x in scalings_of(self._decoder) if isinstance(x, LongRope)]
        self.traits = ModelTraits(
            name=str(module.name_or_path),
            weight_format=weight_format(self._decoder),
            threshold=state.threshold if state else 0,
            is_mixture=bool(getattr(self._decoder.config, "num_experts_per_tok", None)),
            is_chunk_invariant=False,  # PyTorch's own kernels round differently for each shape.
            long_rope_from=min(limits) + 1 if limits else None,
            takes_drafts=not self.new_cache().forgets,
        )
        self._footprints: dict[int, Footprint] = {}

    @cached_property
    def fingerprint(self) -> str:
        state = enabled_state(self._decoder)
        identity = identify(self.module, state.threshold, state.cache_dtype)
        return fingerprint(identity, self._decoder.config)

    def new_cache(self) -> TransformersCache:
        return TransformersCache(self.module)

    def cache_bytes(self, tokens: int, spare: int) -> int:
        if spare not in self._footprints:
            sample = self.new_cache()
            self._run(Span([0], sample))
            # Besides the snapshots there is the cache itself.
            self._footprints[spare] = Footprint(sample.inner, RECENT_SNAPSHOTS + 2, spare)
        return self._footprints[spare](tokens)

    def check_budget(self, tokens: int) -> None:
        if state_of(self._decoder):
            check_budget(self._decoder, tokens)

    @torch.inference_mode()
    def embed(self, token_ids: NDArray[np.int64]) -> Floats:
        rows: Floats = self.module.get_input_embeddings()(torch.tensor(token_ids)).float().numpy()
        return rows

    def forward(self, spans: Sequence[Span]) -> Floats:
        pieces = (piece for span in spans for piece in self._pieces(span))
        logits = [rows for piece in pieces if (rows := self._run(piece)) is not None]
        return np.concatenate(logits) if logits else np.empty((0, 0), np.float32)

    def _pieces(self, span: Span) -> list[Span]:
        """The span itself, or its single tokens if a longer call would drop the cache's state."""
        if self._in_chunks or not len(span.cache):
            return [span]
        first_wanted = len(span.tokens) - span.num_logits
        return [
            replace(span, tokens=[token], num_logits=int(i >= first_wanted))
            for i, token in enumerate(span.tokens)
        ]

    def _run(self, span: Span) -> Floats | None:
        cache = span.cache
        assert isinstance(cache, TransformersCache)
        start, stop = len(cache), len(cache) + len(span.tokens)
        inputs: dict[str, Any] = {"input_ids": torch.tensor([span.tokens]), "use_cache": True}
        if self._takes_positions:
            inputs["position_ids"] = torch.arange(start, stop)[None]
        with cache.changing(stop):
            if not span.num_logits and span.observer is None:
                self._decoder(**inputs, cache=cache.inner, **only_filling(self._decoder))
                return None
            if span.num_logits < len(span.tokens):
                inputs["logits_to_keep"] = max(span.num_logits, 1)
            call = partial(self.module, **inputs, cache=cache.inner)
            if span.observer is None:
                output = call()
            else:
                output, states = with_layer_inputs(self.module, span.observer.layers, call)
                for layer, hidden in zip(span.observer.layers, states[0].unbind(1), strict=True):
                    span.observer.on_layer_input(layer, hidden.float().numpy())
        return output.logits[0, -span.num_logits :].float().numpy() if span.num_logits else None
