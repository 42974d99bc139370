"""A config in the making, and the ways of reading keys that several families share."""

from dataclasses import dataclass
from typing import Any

from foveal.loading.gguf.contents import Contents
from foveal.loading.gguf.metadata import Metadata
from foveal.loading.gguf.rope import rope_parameters, share

Fields = dict[str, Any]

WINDOW, KV_HEADS = "attention.sliding_window", "attention.head_count_kv"
PATTERN = "attention.sliding_window_pattern"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Sheet:
    """A file, and the fields that are known so far."""

    keys: Metadata  # Of the architecture.
    contents: Contents
    known: Fields

    @property
    def num_layers(self) -> int:
        count: int = self.known["num_hidden_layers"]
        return count

    def has(self, layer: int, matrix: str) -> bool:
        return f"blk.{layer}.{matrix}.weight" in self.contents.tensors

    def rope(self, *, may_be_partial: bool = False, **options: Any) -> Fields:
        """`options` are those of `rope_parameters`."""
        head_dim, key = self.known["head_dim"], "rope.dimension_count"
        if not may_be_partial:
            self.keys.expect(key, head_dim)
        if (width := self.keys.size(key, head_dim)) % 2 or width > head_dim:
            raise self.keys.refusal(key, f"must be even, and at most {head_dim}")
        context_length = self.known["max_position_embeddings"]
        rope = rope_parameters(self.keys, self.contents, width, context_length, **options)
        if may_be_partial:
            rope["partial_rotary_factor"] = share(width, head_dim)
        return rope

    def window(self) -> int | None:
        """None unless it hides keys within the context."""
        if (size := self.keys.get(WINDOW, int, 0)) < 0:
            raise self.keys.refusal(WINDOW, f"cannot be {size}")
        return size if 0 < size < self.known["max_position_embeddings"] else None

    def windows(self, period: int) -> Fields:
        """Unless the file says, the last layer of each `period` has no window; with 0, all do."""
        if self.keys.is_list(PATTERN):
            slides = self.keys.per_layer(PATTERN, self.num_layers)
        else:
            period = self.keys.get(PATTERN, int, period)
            slides = [not period or (n + 1) % period for n in range(self.num_layers)]
        types = [SLIDING if x else FULL for x in slides]
        return {"sliding_window": self.keys.size(WINDOW), "layer_types": types}

    def mixers(self, other: str) -> list[str]:
        """The layers' types, where those without KV heads are of the `other` type."""
        most = self.known["num_key_value_heads"]
        if set(counts := self.keys.per_layer(KV_HEADS, self.num_layers, most)) - {0, most}:
            raise self.keys.refusal(KV_HEADS, "differs among the layers that attend")
        return [FULL if count else other for count in counts]

    def cap(self, key: str) -> float | None:
        return self.keys.positive(key) if self.keys.get(key, float, 0.0) else None

    def quotient(self, key: str, divisor: int) -> int:
        if (size := self.keys.size(key)) % divisor:
            raise self.keys.refusal(key, f"is not a multiple of {divisor}")
        return size // divisor
