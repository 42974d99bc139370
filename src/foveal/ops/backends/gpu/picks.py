"""A split's list of the keys to attend exactly, and the running softmax over them."""

from typing import NamedTuple

import triton
import triton.language as tl

from foveal.ops.backends.gpu.layout import BLOCK, INFINITY, Index, load_rows
from foveal.ops.backends.gpu.tiles import SPLIT_BLOCKS, Call, Scratch, Tile

CHUNK = tl.constexpr(16)  # Picks that are scored at once.


class Softmax(NamedTuple):
    top: tl.tensor  # [rows]
    mass: tl.tensor  # [rows]: the sum of 2^(score - top).


@triton.jit
def no_mass(rows: tl.constexpr) -> Softmax:
    return Softmax(tl.full([rows], -INFINITY, tl.float32), tl.zeros([rows], tl.float32))


@triton.jit
def add_scores(softmax: Softmax, scores: tl.tensor) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Takes [rows, keys]. Also returns the factor for earlier sums, and these keys' weights."""
    top = tl.maximum(softmax.top, tl.max(scores, 1))
    origin = tl.where(top == -INFINITY, 0.0, top)
    decay, weights = tl.exp2(softmax.top - origin), tl.exp2(scores - origin[:, None])
    return Softmax(top, softmax.mass * decay + tl.sum(weights, 1)), decay, weights


@triton.jit
def log_mass(softmax: Softmax) -> tl.tensor:
    return softmax.top + tl.log2(softmax.mass)


@triton.jit
def add_picks(
    scratch: Scratch, tile: Tile, count: tl.tensor, block: tl.tensor, picked: tl.tensor
) -> tl.tensor:
    """Lists a block's picked keys after the first `count`, and returns the new count."""
    ones = picked.to(tl.int32)
    at = tile.slot * (SPLIT_BLOCKS * BLOCK) + count + tl.cumsum(ones, 0) - 1
    tl.store(scratch.picks + at, block * BLOCK + tl.arange(0, BLOCK), picked)
    return count + tl.sum(ones)


@triton.jit
def score_picks(
    index: Index, call: Call, scratch: Scratch, tile: Tile, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """For a chunk: its tokens, which are listed, their scores, and how far those may be off."""
    at = start + tl.arange(0, CHUNK)
    listed = at < count
    tokens = tl.load(scratch.picks + tile.slot * (SPLIT_BLOCKS * BLOCK) + at, listed, 0)
    keys = load_rows(index, index.key_rows, tile.head, tokens, listed)
    scores = tl.dot(tile.queries, keys.trans(), input_precision=call.precision) * tile.scale
    errors = tile.error[:, None] * tl.sqrt_rn(tl.sum(keys * keys, 1))[None, :]
    return tokens, listed, tl.where(listed[None, :], scores, -INFINITY), errors
