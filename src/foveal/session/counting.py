"""Counting the tokens of texts that may be too long to tokenise at once."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from foveal.text.tokenizer import Tokenizer

_PIECE_CHARACTERS = 50_000  # Tokenising megabytes at once takes gigabytes.
_SAMPLES, _SAMPLE_CHARACTERS = 48, 512


def count_tokens(tokenizer: Tokenizer, text: str) -> int:
    """Exact, but for about one token too many in every 50,000 characters."""
    starts = range(0, len(text), _PIECE_CHARACTERS)
    return sum(len(tokenizer.encode(text[at : at + _PIECE_CHARACTERS])) for at in starts)


def estimate_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    """From evenly spaced samples, so that it takes the same few milliseconds at any size."""
    starts = [0, *accumulate(map(len, texts))]
    if (total := starts[-1]) <= _SAMPLES * _SAMPLE_CHARACTERS:
        return count_tokens(tokenizer, "\n".join(texts))
    density = 0.0
    for number in range(_SAMPLES):
        offset = (2 * number + 1) * total // (2 * _SAMPLES)
        at = bisect_right(starts, offset) - 1
        start = max(min(offset - starts[at], len(texts[at]) - _SAMPLE_CHARACTERS), 0)
        sample = texts[at][start : start + _SAMPLE_CHARACTERS]
        density += len(tokenizer.encode(sample)) / len(sample)
    return round(total * density / _SAMPLES)
