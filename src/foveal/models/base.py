"""What the engine needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foveal.cache.base import ModelCache
from foveal.host.stats import AttentionStats

Floats = NDArray[np.float32]
ATTENDED = np.dtype([("key", np.int32), ("weight", np.float32)])  # A position, and its attention.


class Observer(Protocol):
    """Sees the hidden states of one span on their way through the model."""

    @property
    def layers(self) -> Sequence[int]: ...

    def on_layer_input(self, layer: int, hidden: Floats) -> None:
        """`hidden` is [tokens, hidden_size], and is overwritten after the call."""


@dataclass(slots=True)
class Watch:
    """Asks where a span's tokens look: for each head, its heaviest key among `keys`.

    A head whose weights there are all under the threshold may name another, with its true weight,
    or none, with 0. So do layers that see only a part of the text.
    """

    keys: range
    # The answer, of ATTENDED: [num_logits, layers, heads]. Only a native model gives one.
    found: NDArray[np.void] | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """New tokens of one sequence: a chunk of its prompt, or a token and its draft."""

    tokens: Sequence[int]
    cache: ModelCache  # Its length is the position of the first token.
    num_logits: int = 0  # For how many of the last tokens the logits are wanted.
    observer: Observer | None = None
    is_tentative: bool = False  # Whether the cache must then be able to go back to any token.
    watch: Watch | None = None


@dataclass(frozen=True)
class ModelTraits:
    name: str  # As the user gave it.
    weight_format: str
    threshold: float
    is_mixture: bool  # Of experts.
    # Whether no bit of a result depends on how a text is cut into spans.
    is_chunk_invariant: bool
    # Under LongRoPE, a span that reaches this length takes other frequencies.
    long_rope_from: int | None = None
    forgets: bool = False  # As its caches do.
    takes_drafts: bool = True  # Whether its spans can be tentative.


class Model(Protocol):
    """`NativeModel`, or `TransformersModel` for every other family. Use it from one thread."""

    traits: ModelTraits
    stats: AttentionStats

    @property
    def fingerprint(self) -> str:
        """A digest of the weights and settings that shape a cache."""

    def new_cache(self) -> ModelCache: ...

    def cache_bytes(self, tokens: int, spare: int) -> int:
        """The most memory that a cache of `tokens` takes, with room reserved for `spare` more."""

    def check_budget(self, tokens: int) -> None:
        """Raises `BudgetError` if the memory budget cannot hold so many tokens."""

    def embed(self, token_ids: NDArray[np.int64]) -> Floats:
        """The tokens' embeddings, [..., hidden_size], up to a factor that is the same for all."""

    def forward(self, spans: Sequence[Span]) -> Floats:
        """Adds each span's tokens to its own cache. Returns the wanted logits, [rows, vocab_size].

        If it raises, the caller must `truncate` each cache before using it again.
        """
