"""A model that goes from token ids to logits in C++, without torch or transformers."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foveal.cache.layered import CacheSpec, LayeredCache
from foveal.errors import FovealError
from foveal.host.digest import digest
from foveal.host.native import lib
from foveal.host.stats import AttentionStats
from foveal.host.threads import thread_count
from foveal.host.weights import Weight
from foveal.models import converted
from foveal.models.base import ATTENDED, Floats, ModelTraits, Span
from foveal.models.blueprint import Attention, Recalling
from foveal.models.building.model import build_model
from foveal.models.config import Config, size_in
from foveal.models.rope import RopeSets
from foveal.settings import cache_root, check_threshold


class NativeModel:
    """The `Model` of the families in `families/`. Making one reads none of its weights.

    config: as `hf/native/export.py` resolves it. No text may pass its `max_length`, if any.
    weights: by transformers' names, with each expert as an MLP of its own
    fingerprint: called at most once, when the digest is first needed
    memory: the budget of each cache, in bytes; rows beyond it spill to files in `folder`
    """

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, Weight],
        *,
        name: str,
        threshold: float,
        fingerprint: Callable[[], str],
        memory: int | None = None,
        folder: Path | None = None,
    ) -> None:
        check_threshold(threshold)
        self.config = config
        self._weights = dict(weights)  # C++ holds their addresses.
        self._model, self._blueprint, caches = build_model(config, self._weights)
        self._rope = RopeSets(config)
        self._digest = fingerprint
        self._vocab_size: int = config["vocab_size"]
        self._num_layers: int = config["num_hidden_layers"]
        self._max_length = size_in(config, "max_length") if "max_length" in config else None
        self.cache_spec = CacheSpec(caches)
        if memory is not None:
            self.cache_spec = self.cache_spec.within(memory, folder or cache_root())

        self.stats = AttentionStats()
        self.traits = ModelTraits(
            name=name,
            weight_format=config["weight_format"],
            threshold=threshold,
            is_mixture=self._blueprint.is_mixture,
            is_chunk_invariant=True,
            long_rope_from=self._rope.long_from,
            forgets=self.new_cache().forgets,
        )

    @cached_property
    def fingerprint(self) -> str:
        own, layers = self._digest(), self.config.get(converted.FIELD)
        # In PyTorch, the same converted model keeps other tensors in its cache.
        return digest([own, layers]) if layers else own

    def with_layers(self, layers: list[converted.ConvertedLayer]) -> "NativeModel":
        """On the same weights, with no budget. A window can also go on from this one's cache."""
        return NativeModel(
            {**self.config, converted.FIELD: layers},
            self._weights,
            name=self.traits.name,
            threshold=self.traits.threshold,
            fingerprint=self._digest,
        )

    @property
    def weight_bytes(self) -> int:
        return sum({id(weight): weight.data.nbytes for weight in self._weights.values()}.values())

    @property
    def weight_bytes_per_token(self) -> float:
        """What a decoding step reads: all weights but the embedding tables and the idle experts."""
        return sum(
            weight.data.nbytes * self._use_of(name)
            for name, weight in self._weights.items()
            if not name.startswith("model.embed_tokens")
        )

    @property
    def layer_weights_per_token(self) -> float:
        """How many weights of the layers' matrices multiply each token."""
        return sum(
            math.prod(weight.shape) * self._use_of(name)
            for name, weight in self._weights.items()
            if ".layers." in name and len(weight.shape) == 2
        )

    def _use_of(self, name: str) -> float:
        """The share of tokens that use a weight."""
        return self._expert_use if ".experts." in name else 1

    @cached_property
    def _expert_use(self) -> float:
        routers = (mlp.router for block in self._blueprint.blocks for mlp in block.feed_forward)
        return min((router.top_k / router.count for router in routers if router), default=1)

    @cached_property
    def _most_heads(self) -> int:
        mixers = (block.mixer for block in self._blueprint.blocks)
        parts = (mixer.attention if isinstance(mixer, Recalling) else mixer for mixer in mixers)
        return max((part.num_heads for part in parts if isinstance(part, Attention)), default=0)

    def new_cache(self) -> LayeredCache:
        return self.cache_spec.new_cache()

    def cache_bytes(self, tokens: int, spare: int) -> int:
        return self.cache_spec.nbytes(tokens)

    def check_budget(self, tokens: int) -> None:
        self.cache_spec.check_budget(tokens)

    def embed(self, token_ids: NDArray[np.int64]) -> Floats:
        return self._weights["model.embed_tokens.weight"].rows(token_ids)

    def forward(self, spans: Sequence[Span]) -> Floats:
        """See `Model.forward`. Its scratch memory grows with the spans' tokens."""
        token_ids: list[int] = []
        caches: list[LayeredCache] = []
        native_spans, rows, is_observed = [], 0, False
        for span in spans:
            cache, count = self._checked_cache(span, caches), len(span.tokens)
            start, ropes = cache.length, self._rope.for_length(cache.length + count)
            handles = cache.prepare(count, span.is_tentative)
            native_spans.append(lib.Span(handles, 1, start, count, span.num_logits, ropes, 0, 0))
            if watch := span.watch:
                shape = span.num_logits, self._num_layers, self._most_heads
                watch.found, keys = np.zeros(shape, ATTENDED), watch.keys
                native_spans[-1].watch(keys.start, keys.stop, watch.found.ctypes.data, shape[-1])
            caches.append(cache)
            token_ids.extend(span.tokens)
            rows += span.num_logits
            is_observed = is_observed or span.observer is not None

        logits = np.empty((rows, self._vocab_size), np.float32)
        if not spans:
            return logits
        threshold = self.traits.threshold
        step = lib.ForwardPass(self._model, native_spans, token_ids, threshold, is_observed, logits)
        if is_observed:
            self._run_observers(step, spans, caches)
        _run_until(step, self._num_layers, caches)
        self.stats.add(*step.counts())
        for span, cache in zip(spans, caches, strict=True):
            cache.advance(len(span.tokens))
        return logits

    def _checked_cache(self, span: Span, taken: list[LayeredCache]) -> LayeredCache:
        """The span's cache, once the span is safe to hand to C++."""
        cache, tokens = span.cache, span.tokens
        if not isinstance(cache, LayeredCache) or cache in taken:
            raise FovealError("each span needs a cache of its own, from this model's new_cache")
        if len(tokens) == 0:
            raise FovealError("a span needs at least one token")
        if not 0 <= span.num_logits <= len(tokens):
            raise FovealError(
                f"a span of {len(tokens)} tokens cannot give {span.num_logits} logits"
            )
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            wrong = next(token for token in tokens if not 0 <= token < self._vocab_size)
            raise FovealError(f"token id {wrong} is not among the model's {self._vocab_size:,}")
        if self._max_length is not None and cache.length + len(tokens) > self._max_length:
            raise FovealError(
                f"{cache.length + len(tokens):,} tokens do not fit the model's window of "
                f"{self._max_length:,}; shorten the text"
            )
        return cache

    def _run_observers(
        self, step: lib.ForwardPass, spans: Sequence[Span], caches: list[LayeredCache]
    ) -> None:
        """Stops before each layer that an observer names, and shows it its own span's input."""
        layers = {layer for span in spans if span.observer for layer in span.observer.layers}
        if wrong := layers - set(range(self._num_layers)):
            raise FovealError(f"layer {min(wrong)} is not among the model's {self._num_layers}")
        for layer in sorted(layers):
            _run_until(step, layer, caches)
            hidden, start = step.hidden(), 0
            for span in spans:
                stop = start + len(span.tokens)
                if span.observer is not None and layer in span.observer.layers:
                    span.observer.on_layer_input(layer, hidden[start:stop])
                start = stop


def _run_until(step: lib.ForwardPass, stop: int, caches: list[LayeredCache]) -> None:
    """Runs the layers before `stop`, and widens each cache whose rows overflow on the way."""
    while overflow := step.run(stop, thread_count(), 0):
        span, layer = overflow
        step.set_caches(span, caches[span].widen(layer))
