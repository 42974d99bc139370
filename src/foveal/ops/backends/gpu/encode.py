"""Codes finished blocks, by the rules of native/kernels/encode.h, which explains the margins."""

import triton
import triton.language as tl

from foveal.ops import reference
from foveal.ops.backends.gpu.layout import (
    BLOCK,
    INFINITY,
    LEVELS,
    MID_CODE,
    Index,
    Record,
    load_rows,
    nearest,
    record_at,
    store_channels,
    store_nibbles,
)

MIN_STEP = tl.constexpr(reference.MIN_STEP)


@triton.jit
def _fit_grid(rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each channel's minimum and step, the codes, their errors in steps, and if all is finite."""
    low = tl.min(rows, 0)
    step = tl.maximum(tl.div_rn(tl.max(rows, 0) - low, 1.0 * LEVELS), MIN_STEP)
    steps = tl.div_rn(rows - low[None, :], step[None, :])
    codes = nearest(tl.minimum(tl.where(steps > 0, steps, 0.0), 1.0 * LEVELS))
    finite = tl.min((tl.abs(rows) < INFINITY).to(tl.int32)) == 1
    return low, step, codes, steps - codes, finite


@triton.jit
def _encode_keys(index: Index, record: Record, rows: tl.tensor) -> None:
    low, step, codes, errors, finite = _fit_grid(rows)
    store_channels(index, record.key_min, low)
    store_channels(index, record.key_step, step)
    store_nibbles(record.key_codes, BLOCK, index.width, codes.to(tl.uint8))

    residuals = tl.sqrt_rn(tl.sum(errors * errors, 1)) + 2.0**-10
    largest = tl.max(residuals)
    units = tl.ceil(tl.div_rn(residuals, largest) * 255.0)
    tl.store(record.residuals + tl.arange(0, BLOCK), tl.where(units < 255, units, 255).to(tl.uint8))
    tl.store(record.residual_max, largest)

    centred = tl.where(tl.arange(0, index.channels)[None, :] < index.dim, codes - MID_CODE, 0.0)
    tl.store(record.code_norm, tl.sqrt_rn(tl.max(tl.sum(centred * centred, 1))))
    reach = tl.abs(low) + step * LEVELS
    tl.store(record.key_norm, tl.where(finite, tl.sqrt_rn(tl.sum(reach * reach)) + 1e-15, INFINITY))


@triton.jit
def _encode_values(index: Index, record: Record, rows: tl.tensor) -> None:
    low, step, codes, _, finite = _fit_grid(rows)
    store_channels(index, record.value_min, low)
    store_channels(index, record.value_step, step)
    store_nibbles(record.value_codes, index.width, BLOCK, codes.to(tl.uint8).trans())

    mean = tl.where(finite, tl.sum(rows * (1.0 / BLOCK), 0), 0.0)
    store_channels(index, record.value_mean, mean)
    offsets, step_squared = rows - mean[None, :], tl.sum(step * step)
    blurred = tl.sum((tl.sum(offsets * offsets, 1) + 1e-30 < step_squared).to(tl.int32))
    usable = finite & (blurred <= BLOCK // 2)
    tl.store(record.value_step_norm, tl.where(usable, tl.sqrt_rn(step_squared), INFINITY))


@triton.jit(do_not_specialize=["first"])
def encode(index: Index, first: tl.tensor) -> None:
    """A program for each block from `first` on, and for each head."""
    block, head = first + tl.program_id(0), tl.program_id(1)
    record = record_at(index, head, block)
    spare = tl.arange(0, 16)  # The header's padding is saved too, so it must hold no old data.
    tl.store(record.key_norm + spare, 0.0, spare >= 4)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    _encode_keys(index, record, load_rows(index, index.key_rows, head, tokens, tokens >= 0))
    _encode_values(index, record, load_rows(index, index.value_rows, head, tokens, tokens >= 0))
