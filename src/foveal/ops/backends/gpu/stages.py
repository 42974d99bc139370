"""The steps of docs/design.md as four kernels, each split along the keys.

A step needs the normaliser that all splits of the step before found, so each is its own launch.
Unlike the CPU's kernels these read every block's value codes, however light the block.
"""

import triton
import triton.language as tl

from foveal.ops import reference
from foveal.ops.backends.gpu.layout import (
    BLOCK,
    INFINITY,
    MID_CODE,
    Index,
    Record,
    load_channels,
    load_nibbles,
    load_rows,
    nearest,
    record_at,
)
from foveal.ops.backends.gpu.picks import (
    CHUNK,
    Softmax,
    add_picks,
    add_scores,
    log_mass,
    no_mass,
    score_picks,
)
from foveal.ops.backends.gpu.tiles import (
    DENSE_BEFORE,
    SPLIT_BLOCKS,
    Call,
    Scratch,
    Tile,
    load_tile,
    query_row,
    visible_keys,
)

ESTIMATED, LOWER, ATTENDED = map(tl.constexpr, range(3))  # Of `Scratch.masses`.
COARSE_VALUES = tl.constexpr(reference.COARSE_VALUES)
SUM_MARGIN = tl.constexpr(1 / 64)  # Off log2(Z-), for the error of its exponentials and sums.
STRIDE = tl.constexpr(64)  # Splits that are read at once.


@triton.jit
def _estimate(index: Index, tile: Tile, record: Record) -> tuple[tl.tensor, ...]:
    """A block's scores, [rows, BLOCK], and each row's slope and floor: native/kernels/scan.h."""
    queries = tile.queries * tile.scale
    folded = queries * load_channels(index, record.key_step)[None, :]
    unit = tl.maximum(tl.max(tl.abs(folded), 1), 1e-30) * (1.0 / 127)
    scaled = tl.div_rn(folded, unit[:, None])
    levels = nearest(scaled)
    lost = scaled - levels
    codes = load_nibbles(record.key_codes, BLOCK, index.width, BLOCK, index.channels)
    dots = tl.dot(levels.to(tl.int8), codes, out_dtype=tl.int32).to(tl.float32)
    offset = tl.sum(queries * load_channels(index, record.key_min)[None, :], 1)
    offset += MID_CODE * unit * tl.sum(lost, 1)

    norm = tl.sqrt_rn(tl.sum(folded * folded, 1)) + 1e-17
    slope = norm * (tl.load(record.residual_max) * (1.001 / 255))
    floor = tl.sqrt_rn(tl.sum(lost * lost, 1)) * unit * tl.load(record.code_norm)
    floor += tile.error * tl.load(record.key_norm)
    return dots * unit[:, None] + offset[:, None], slope, floor


@triton.jit
def _block_scratch(call: Call, scratch: Scratch, tile: Tile, i: tl.tensor) -> tuple[tl.tensor, ...]:
    """Pointers to the estimates, slopes and floors of the split's block i."""
    at, row = tile.slot * SPLIT_BLOCKS + i, tl.arange(0, call.rows)
    estimates = scratch.estimates + (at * call.rows + row[:, None]) * BLOCK + tl.arange(0, BLOCK)
    slopes = scratch.radii + at * 2 * call.rows + row
    return estimates, slopes, slopes + call.rows


@triton.jit
def _masses(call: Call, scratch: Scratch, slot: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    return scratch.masses + (slot * 3 + kind) * call.rows


@triton.jit
def _add_exact_mass(
    index: Index,
    call: Call,
    scratch: Scratch,
    tile: Tile,
    count: tl.tensor,
    softmax: Softmax,
    kind: tl.constexpr,
) -> None:
    """Ends a stage: stores the split's mass, with that of its picks, and their count."""
    tl.debug_barrier()  # Other threads of the program wrote the list.
    for start in range(0, count, CHUNK):
        _, _, scores, errors = score_picks(index, call, scratch, tile, start, count)
        softmax = add_scores(softmax, scores - errors if kind == LOWER else scores)[0]
    tl.store(_masses(call, scratch, tile.slot, kind) + tl.arange(0, call.rows), log_mass(softmax))
    tl.store(scratch.counts + tile.slot, count)


@triton.jit
def _log_normaliser(call: Call, scratch: Scratch, kind: tl.constexpr) -> tl.tensor:
    """Of each row of the tile, over all its splits."""
    splits, softmax = tl.num_programs(1), no_mass(call.rows)
    for start in range(0, splits, STRIDE):
        split = start + tl.arange(0, STRIDE)[None, :]
        at = _masses(call, scratch, tl.program_id(0).to(tl.int64) * splits + split, kind)
        masses = tl.load(at + tl.arange(0, call.rows)[:, None], split < splits, -INFINITY)
        softmax = add_scores(softmax, masses)[0]
    return log_mass(softmax)


@triton.jit
def _coarse_blocks(scratch: Scratch, tile: Tile) -> tl.tensor:
    """Which of the split's blocks have value steps far above the median of the tile's."""
    own = tl.load(scratch.steps + tile.slot * SPLIT_BLOCKS + tl.arange(0, SPLIT_BLOCKS))
    blocks = tl.num_programs(1) * SPLIT_BLOCKS
    # Counting the finer blocks against the others needs no sort.
    votes = tl.zeros([SPLIT_BLOCKS], tl.int32)
    for start in range(0, blocks, 4 * STRIDE):
        block = start + tl.arange(0, 4 * STRIDE)[None, :]
        at = scratch.steps + tl.program_id(0).to(tl.int64) * blocks + block
        steps = tl.load(at, block < blocks, INFINITY)
        vote = tl.where(steps * COARSE_VALUES < own[:, None], 1, -1)
        votes += tl.sum(tl.where(steps < INFINITY, vote, 0), 1)
    return (votes >= 0).to(tl.int32)


@triton.jit
def _reaching(
    call: Call, scratch: Scratch, tile: Tile, record: Record, i: tl.tensor, cut: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A block's estimates and radii, and the keys whose upper bound is not below a row's cut."""
    at, slopes, floors = _block_scratch(call, scratch, tile, i)
    estimates = tl.load(at)
    residuals = tl.load(record.residuals + tl.arange(0, BLOCK)).to(tl.float32)
    radii = tl.load(slopes)[:, None] * residuals[None, :] + tl.load(floors)[:, None]
    below = estimates + radii < cut[:, None]  # Never, if the cut is NaN.
    reaches = ~below & (estimates > -INFINITY) & tile.real[:, None]
    return estimates, radii, tl.max(reaches.to(tl.int32), 0) == 1


@triton.jit
def _coded_values(index: Index, record: Record, weights: tl.tensor) -> tl.tensor:
    """A block's weighted sum. Weights are rounded to 7 bits, but the mean carries their mass."""
    unit = tl.maximum(tl.max(weights, 1), 1e-30)[:, None] * (1.0 / 127)
    levels = nearest(weights / unit)
    codes = load_nibbles(record.value_codes, index.width, BLOCK, index.channels, BLOCK)
    dots = tl.dot(levels.to(tl.int8), codes, out_dtype=tl.int32).to(tl.float32)
    mean = load_channels(index, record.value_mean)[None, :]
    low = load_channels(index, record.value_min)[None, :] - mean
    offsets = dots * load_channels(index, record.value_step)[None, :]
    return (offsets + low * tl.sum(levels, 1)[:, None]) * unit + mean * tl.sum(weights, 1)[:, None]


@triton.jit(do_not_specialize=["length"])
def scan(index: Index, call: Call, scratch: Scratch, length: tl.tensor, scale: tl.tensor) -> None:
    """Estimates the scores, and picks the blocks whose codes will not do."""
    tile = load_tile(index, call, length, scale)
    softmax, count = no_mass(call.rows), tl.zeros([], tl.int32)
    for i in range(SPLIT_BLOCKS):
        block, step = tile.first + i, tl.full([], INFINITY, tl.float32)
        visible = visible_keys(index, call, tile, length, block)
        past = (block < tile.position // BLOCK) & (tile.position >= DENSE_BEFORE)
        if past & (tl.min(visible.to(tl.int32)) == 1):
            record = record_at(index, tile.head, block)
            estimates, slope, floor = _estimate(index, tile, record)
            bounded = tl.min((slope * 255 + floor < 1e30).to(tl.int32)) == 1
            step = tl.where(bounded, tl.load(record.value_step_norm), INFINITY)
            if step < INFINITY:
                at, slopes, floors = _block_scratch(call, scratch, tile, i)
                tl.store(at, estimates)
                tl.store(slopes, slope)
                tl.store(floors, floor)
                softmax = add_scores(softmax, estimates)[0]
        tl.store(scratch.steps + tile.slot * SPLIT_BLOCKS + i, step)
        if step == INFINITY:
            count = add_picks(scratch, tile, count, block, visible)
    _add_exact_mass(index, call, scratch, tile, count, softmax, ESTIMATED)


@triton.jit(do_not_specialize=["length"])
def select(
    index: Index,
    call: Call,
    scratch: Scratch,
    length: tl.tensor,
    scale: tl.tensor,
    log_threshold: tl.tensor,
) -> None:
    """Picks keys against the estimated normaliser, and bounds the true one from below."""
    tile = load_tile(index, call, length, scale)
    cut = _log_normaliser(call, scratch, ESTIMATED) + log_threshold
    coarse = _coarse_blocks(scratch, tile)
    softmax, count = no_mass(call.rows), tl.load(scratch.counts + tile.slot)
    for i in range(SPLIT_BLOCKS):
        if tl.load(scratch.steps + tile.slot * SPLIT_BLOCKS + i) < INFINITY:
            record = record_at(index, tile.head, tile.first + i)
            is_coarse = tl.max(tl.where(tl.arange(0, SPLIT_BLOCKS) == i, coarse, 0)) == 1
            own_cut = cut - tl.where(is_coarse, INFINITY, 0.0)
            estimates, radii, picked = _reaching(call, scratch, tile, record, i, own_cut)
            count = add_picks(scratch, tile, count, tile.first + i, picked)
            tl.debug_barrier()  # Another thread may yet have to read an estimate.
            tl.store(_block_scratch(call, scratch, tile, i)[0], -INFINITY, picked[None, :])
            softmax = add_scores(softmax, tl.where(picked, -INFINITY, estimates - radii))[0]
    _add_exact_mass(index, call, scratch, tile, count, softmax, LOWER)


@triton.jit(do_not_specialize=["length"])
def attend(
    index: Index,
    call: Call,
    scratch: Scratch,
    length: tl.tensor,
    scale: tl.tensor,
    log_threshold: tl.tensor,
) -> None:
    """Picks the stragglers, and takes the split's softmax over its picks and its codes."""
    tile = load_tile(index, call, length, scale)
    cut = _log_normaliser(call, scratch, LOWER) - SUM_MARGIN + log_threshold
    softmax, count = no_mass(call.rows), tl.load(scratch.counts + tile.slot)
    total = tl.zeros([call.rows, index.channels], tl.float32)
    for i in range(SPLIT_BLOCKS):
        if tl.load(scratch.steps + tile.slot * SPLIT_BLOCKS + i) < INFINITY:
            record = record_at(index, tile.head, tile.first + i)
            estimates, _radii, picked = _reaching(call, scratch, tile, record, i, cut)
            count = add_picks(scratch, tile, count, tile.first + i, picked)
            softmax, decay, weights = add_scores(softmax, tl.where(picked, -INFINITY, estimates))
            total = total * decay[:, None] + _coded_values(index, record, weights)

    tl.debug_barrier()  # Other threads of the program wrote the list.
    for start in range(0, count, CHUNK):
        tokens, listed, scores, _errors = score_picks(index, call, scratch, tile, start, count)
        softmax, decay, weights = add_scores(softmax, scores)
        values = load_rows(index, index.value_rows, tile.head, tokens, listed)
        total = total * decay[:, None] + tl.dot(weights, values, input_precision=call.precision)
        if call.exact is not None:
            marks = call.exact + tile.rows[:, None] * length + tokens[None, :]
            tl.store(marks, 1, tile.real[:, None] & listed[None, :])

    row = tl.arange(0, call.rows)
    tl.store(_masses(call, scratch, tile.slot, ATTENDED) + row, log_mass(softmax))
    at = (tile.slot * call.rows + row[:, None]) * index.channels + tl.arange(0, index.channels)
    tl.store(scratch.means + at, total / tl.where(softmax.mass == 0, 1.0, softmax.mass)[:, None])


@triton.jit(do_not_specialize=["splits"])
def merge(index: Index, call: Call, scratch: Scratch, splits: tl.tensor) -> None:
    """Joins the splits of one row. A query that sees no key gives zeros."""
    member, channel = tl.program_id(1), tl.arange(0, index.channels)
    softmax, total = no_mass(1), tl.zeros([index.channels], tl.float32)
    for start in range(0, splits, STRIDE):
        split = start + tl.arange(0, STRIDE)
        slot, exists = tl.program_id(0).to(tl.int64) * splits + split, split < splits
        masses = tl.load(_masses(call, scratch, slot, ATTENDED) + member, exists, -INFINITY)
        softmax, decay, weights = add_scores(softmax, masses[None, :])
        at = (slot[:, None] * call.rows + member) * index.channels + channel
        means = tl.load(scratch.means + at, exists[:, None], 0.0)
        total = total * decay + tl.sum(weights.trans() * means, 0)
    out = total / tl.where(softmax.mass == 0, 1.0, softmax.mass)
    tl.store(call.out + query_row(call, member) * index.dim + channel, out, channel < index.dim)
