"""A text as passages to train on and passages held out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from foveal.errors import FovealError

_HELD_OUT = 0.1  # The text's end.
_PIECE = 100_000  # Characters; tokenising megabytes at once takes gigabytes.


@dataclass(frozen=True)
class Corpus:
    training: Tensor  # [passages, length]
    held_out: Tensor  # [tokens]
    opening: Tensor  # What the tokenizer puts before any text, [0 or 1].

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, text: str, length: int) -> "Corpus":
        options: dict[str, Any] = {"add_special_tokens": False, "split_special_tokens": True}
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        encoded = (tokenizer.encode(piece, verbose=False, **options) for piece in pieces)
        ids = torch.cat([torch.tensor(piece, dtype=torch.long) for piece in encoded])
        held = max(int(_HELD_OUT * len(ids)), length)
        if len(ids) - held < length:
            raise FovealError(
                f"the text has {len(ids)} tokens, but training and testing each need a passage of "
                f"{length}; give more text, or a smaller --length"
            )
        first = tokenizer.encode("a")[:1]
        opening = torch.tensor(first if first == [tokenizer.bos_token_id] else [], dtype=torch.long)
        return cls(_passages(ids[:-held], opening, length), ids[-held:], opening)

    @property
    def training_ids(self) -> list[int]:
        """The passages' text, in one piece."""
        return self.training[:, len(self.opening) :].flatten().tolist()

    def test_passages(self, length: int) -> Tensor:
        """[count, length], or one shorter passage if that is all there is."""
        return _passages(self.held_out, self.opening, min(length, len(self.held_out)))


def _passages(ids: Tensor, opening: Tensor, length: int) -> Tensor:
    rows = ids.unfold(0, length - len(opening), length - len(opening))
    return torch.cat([opening.expand(len(rows), -1), rows], dim=1)
