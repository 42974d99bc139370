"""The algorithm in plain PyTorch, to read and to test the kernels against.

It takes the kernels' steps one position at a time, in float64 and with true exponentials. So it
needs none of their terms for float error, and differs from them only at the edge of a decision.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.host.layout import BLOCK, Shape
from foveal.ops.native import lib

LEVELS = 15
MID_CODE = LEVELS / 2
MIN_STEP = 1e-20
COARSE_VALUES = 4  # Times the median value step.
MEAN_BUDGET = 0.5  # Times the threshold.
MAX_GAIN = 2
TICK = math.log(2) / 2048  # Estimates lie whole ticks apart, so that integers can weigh them.


@dataclass
class Codes:
    """rows ≈ minimum + step * codes, within each block."""

    rows: Tensor  # [blocks, BLOCK, dim]
    minimum: Tensor  # [blocks, 1, dim]
    step: Tensor  # [blocks, 1, dim]
    codes: Tensor  # [blocks, BLOCK, dim], from 0 to LEVELS

    @property
    def decoded(self) -> Tensor:
        return self.minimum + self.step * self.codes


def encode(rows: Tensor) -> Codes:
    """Codes whole blocks of rows, [tokens, dim]. It rounds in float32, as the kernels do."""
    blocks = rows.float().unflatten(0, (-1, BLOCK))
    minimum = blocks.amin(1, keepdim=True)
    step = ((blocks.amax(1, keepdim=True) - minimum) / LEVELS).clamp(min=MIN_STEP)
    codes = ((blocks - minimum) / step).round().clamp(0, LEVELS)
    return Codes(blocks.double(), minimum.double(), step.double(), codes.double())


def round_to_int8(x: Tensor, half_total: Tensor, depth: int, tick: float = 0) -> Tensor:
    """Rounds along the last axis, coarsely enough that the kernels' sums fit in 16 bits.

    half_total: a bound on the magnitudes of any half of that axis, summed
    tick: unless 0, the unit of rounding is a multiple of it
    """
    budget = 32767 // LEVELS - depth // 4 - 1
    unit = torch.maximum(x.abs().amax(-1, keepdim=True) / 127, half_total / budget) + 1e-300
    if tick:
        unit = (unit / tick).ceil() * tick
    return (x / unit).round() * unit


def scan(queries: Tensor, keys: Codes) -> tuple[Tensor, Tensor]:
    """Estimates of the scores of [heads, dim] queries, and radii that hold the true scores.

    Both are [heads, blocks, BLOCK].
    """
    queries = queries[:, None, None]
    folded = queries * keys.step
    width = Shape(1, 1, folded.shape[-1]).width
    half_total = folded.norm(dim=-1, keepdim=True) * math.sqrt(width / 2)
    rounded = round_to_int8(folded, half_total, width, TICK)
    centred = keys.codes - MID_CODE
    estimate = (queries * keys.minimum + folded * MID_CODE + rounded * centred).sum(-1)
    residual = ((keys.rows - keys.decoded) / keys.step).norm(dim=-1)
    code_norm = centred.norm(dim=-1).amax(-1, keepdim=True)
    radius = folded.norm(dim=-1) * residual + (folded - rounded).norm(dim=-1) * code_norm
    return estimate, radius


def usable_blocks(keys: Codes, values: Codes, visible: Tensor) -> Tensor:
    """The blocks whose codes will do, bool [blocks], given bool [blocks, BLOCK]."""
    step = values.step.norm(dim=-1)
    spread = (values.rows - values.rows.mean(1, keepdim=True)).norm(dim=-1)
    blurred = (spread + 1e-15 < step).sum(-1) > BLOCK // 2
    step = step[:, 0]
    fine = visible.all(-1) & step.isfinite() & ~blurred
    finite = keys.rows.isfinite().flatten(1).all(-1)
    usable: Tensor = fine & finite & (step <= COARSE_VALUES * step[fine].median())
    return usable


def select(
    scores: Tensor, estimate: Tensor, radius: Tensor, coded: Tensor, threshold: float
) -> Tensor:
    """Narrows `coded`, bool [blocks, BLOCK], to keys that weigh under `threshold` for every head.

    scores: the true ones, [heads, keys], of which only those not coded are read
    """

    def narrowed(coded: Tensor, stand_in: Tensor) -> Tensor:
        log_normaliser = _merge(scores, stand_in, coded).logsumexp(-1)[:, None, None]
        return coded & (estimate + radius < math.log(threshold) + log_normaliser).all(0)

    coded = narrowed(coded, estimate)
    widest = radius.amax(-1, keepdim=True)
    return narrowed(coded, estimate - widest)  # The normaliser is now a true lower bound.


def blend_codes(weights: Tensor, values: Codes, threshold: float) -> Tensor:
    """The coded keys' part of the output, [heads, dim], from weights [heads, blocks, BLOCK]."""
    mean = values.rows.mean(1, keepdim=True)
    mass = weights.sum(-1)
    # The light blocks lie under the highest cutoff, in quarter octaves, at which they fit a budget.
    budget = MEAN_BUDGET * threshold
    cutoffs = budget * 2 ** (-torch.arange(1, 65) / 4)
    under = mass <= cutoffs[:, None, None]
    light = (under & ((mass * under).sum(-1, keepdim=True) <= budget)).any(0)
    gain = (mass.sum(-1) / (mass * ~light).sum(-1)).nan_to_num(1).clamp(max=MAX_GAIN)
    rounded = round_to_int8(weights, mass[..., None], BLOCK) * ~light[..., None]
    offsets = torch.einsum("hbk,bkd->hd", rounded, (values.decoded - mean).nan_to_num(0, 0, 0))
    return mass @ mean[:, 0].nan_to_num(0, 0, 0) + gain[:, None] * offsets


def attend_position(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """One group's scaled queries, [heads, dim], at the last of `keys`, [keys, dim].

    Returns the output, [heads, dim], and the keys attended exactly, bool [keys].
    """
    position = len(keys) - 1
    scores = (queries @ keys.T).masked_fill(~visible, -math.inf)
    exact_values = values.masked_fill(~visible[:, None], 0)
    if not visible.any():
        return torch.zeros_like(queries), visible
    if threshold == 0 or position < lib.DENSE_BEFORE:
        return scores.softmax(-1) @ exact_values, visible

    past = position // BLOCK * BLOCK
    key_codes, value_codes = encode(keys[:past]), encode(values[:past])
    usable = usable_blocks(key_codes, value_codes, visible[:past].view(-1, BLOCK))
    estimate, radius = scan(queries, key_codes)
    coded = select(scores, estimate, radius, usable[:, None].expand(-1, BLOCK), threshold)

    weights = _merge(scores, estimate, coded).softmax(-1)
    exact = visible.clone()
    exact[:past] &= ~coded.flatten()
    coded_weights = weights[:, :past].view_as(estimate) * coded
    out = (weights * exact) @ exact_values + blend_codes(coded_weights, value_codes, threshold)
    return out, exact


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    threshold: float,
    scale: float | None = None,
    key_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`foveal.attention` with `return_exact`, over an index's stored keys and values."""
    batch, heads, queries, dim = query.shape
    num_kv_heads, length = keys.shape[1:3]
    query = query.double() * (dim**-0.5 if scale is None else scale)
    keys, values = keys.double(), values.double()
    if key_mask is None:
        key_mask = torch.ones(batch, length, dtype=torch.bool)
    out = torch.zeros_like(query)
    exact = torch.zeros(batch, heads, queries, length, dtype=torch.bool)
    size = heads // num_kv_heads
    for row, head, i in torch.ones(batch, num_kv_heads, queries).nonzero().tolist():
        group, seen = slice(head * size, (head + 1) * size), length - queries + i + 1
        out[row, group, i], exact[row, group, i, :seen] = attend_position(
            query[row, group, i],
            keys[row, head, :seen],
            values[row, head, :seen],
            key_mask[row, :seen],
            threshold,
        )
    return out, exact


def _merge(scores: Tensor, stand_in: Tensor, coded: Tensor) -> Tensor:
    """`scores`, with `stand_in` for the coded keys."""
    merged = scores.clone()
    past = coded.numel()
    merged[:, :past] = stand_in.flatten(1).where(coded.flatten(), scores[:, :past])
    return merged
