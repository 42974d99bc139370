// Step 1: estimate every score from the key codes, and bound each estimate's error.
//
// A key is min + step * (code + e), where the norm of e is its stored residual. The folded query
// q * step is unit * q8 + d, with q8 in int8. So its score is
//   q.min + unit * (q8.code) + 7.5 * sum(d)     the estimate
//   + (q * step).e + d.(code - 7.5)             each bounded by Cauchy-Schwarz.
// A soft cap brings no two numbers further apart, so the bound holds for a capped estimate too.
#pragma once

#include "kernels/nibbles.h"
#include "kernels/rows.h"

namespace foveal::FOVEAL_TARGET {

// A float32 dot product, with the steps before and after it, errs by less than this times the sum
// of its terms' magnitudes. It is several times the textbook bound, to cover the bounds' own
// rounding too.
FOVEAL_INLINE float float_error(int width) { return (width / smaller(kLanes, 8) + 32) * 0x1p-22f; }

// estimate = unit * (q8.code) + offset, with a lane for each row.
struct Fold {
  F4 unit, offset;
};

// Writes q8, [Rows][width], and the rows' radii for this block.
template <int Rows>
FOVEAL_INLINE Fold fold_queries(const Tile& tile, int first, int64_t block, const Record& record,
                                int width, int8_t* q8) {
  const float* queries = tile.queries + first * width;
  F peaks[Rows] = {}, norms[Rows] = {}, offsets[Rows] = {};
  for (int c = 0; c < width; c += kLanes) {
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const F q = load(queries + r * width + c), folded = q * load(record.key_step + c);
      peaks[r] = max(abs(folded), peaks[r]);
      norms[r] = fma(folded, folded, norms[r]);
      offsets[r] = fma(q, load(record.key_min + c), offsets[r]);
    }
  }
  const F4 norm = sqrt(sum_each(norms)) + 1e-17f;  // For squares that underflowed.
  // Half the channels total at most sqrt(width / 2) times the norm, and rounding adds 1/2 to each.
  const F4 for_sums = norm * (__builtin_sqrtf(width / 2) / (kInt8Budget - width / 4 - 1));
  const F4 for_peak = largest_each(peaks) * (1.f / 127);
  const F4 unit = for_peak > for_sums ? for_peak : for_sums, inverse = 1.f / unit;

  F lost[Rows] = {}, lost_norms[Rows] = {};
  for (int c = 0; c < width; c += kWidthUnit) {
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Run levels;
      FOVEAL_UNROLL
      for (int i = 0; i < kRunVectors; ++i) {
        const int at = c + i * kLanes;
        const F scaled = load(queries + r * width + at) * load(record.key_step + at) * inverse[r];
        levels[i] = round_to_int(scaled);
        const F d = scaled - to_float(levels[i]);
        lost[r] += d;
        lost_norms[r] = fma(d, d, lost_norms[r]);
      }
      store_int8(q8 + r * width + c, levels);
    }
  }
  const BlockHeader& header = *record.header;
  const F4 slope = norm * (header.residual_max * (1.001f / 255));
  const F4 rounding = sqrt(sum_each(lost_norms)) * unit * header.code_norm;
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const int64_t at = (first + r) * tile.summaries.stride + block;
    tile.summaries.slope[at] = slope[r];
    tile.summaries.floor[at] = rounding[r] +
                               float_error(width) * tile.query_norms[first + r] * header.key_norm +
                               kCapError * tile.rules.softcap;
  }
  return {unit, sum_each(offsets) + kMidCode * unit * sum_each(lost)};
}

FOVEAL_INLINE float* estimates_at(const Tile& tile, int row, int64_t block) {
  return tile.estimates + (block * tile.positions * tile.group + row) * kBlock;
}

// The widest radius of any key in the block.
FOVEAL_INLINE float radius_at(const Tile& tile, int row, int64_t block) {
  const int64_t at = row * tile.summaries.stride + block;
  return tile.summaries.slope[at] * 255 + tile.summaries.floor[at];
}

// False where float32 could not hold the bound or the estimates.
FOVEAL_INLINE bool is_bounded(float radius) { return radius < 1e30f; }

// Finds the top and the mass of a block's estimates, for Rows rows from `first` on.
template <int Rows>
FOVEAL_INLINE void summarise(const Tile& tile, int first, int64_t block) {
  const float* estimates = estimates_at(tile, first, block);
  F tops[Rows], masses[Rows] = {};
  for (F& top : tops) top = splat(-kInfinity);
  for (int key = 0; key < kBlock; key += 2 * kLanes) {
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float* at = estimates + r * kBlock + key;
      tops[r] = max(max(load(at), load(at + kLanes)), tops[r]);
    }
  }
  const F4 top = largest_each(tops);
  for (int key = 0; key < kBlock; key += 2 * kLanes) {
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float* at = estimates + r * kBlock + key;
      masses[r] += rough_exp2(load(at) - top[r]) + rough_exp2(load(at + kLanes) - top[r]);
    }
  }
  const F4 mass = sum_each(masses);
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const int64_t at = (first + r) * tile.summaries.stride + block;
    tile.summaries.top[at] = top[r];
    tile.summaries.mass[at] = mass[r];
  }
}

// The keys of a block whose upper bound is not below `cut`.
FOVEAL_INLINE KeySet reaching(const Tile& tile, int row, int64_t block, float cut) {
  const int64_t at = row * tile.summaries.stride + block;
  const F slope = splat(tile.summaries.slope[at]);
  const float floor = tile.summaries.floor[at];
  const float* estimates = estimates_at(tile, row, block);
  const uint8_t* residuals = record_at(*tile.index, tile.head, block).residuals;
  KeySet keys = {};
  FOVEAL_UNROLL
  for (int key = 0; key < kBlock; key += kLanes) {
    const F upper = fma(load(residuals + key), slope, load(estimates + key));
    keys.words[key / 64] |= uint64_t(lane_bits(upper >= cut - floor)) << key % 64;
  }
  return keys;
}

// Width is the index's, or 0 where it is not known at compile time.
template <int Width, int Rows>
void scan_block(const Tile& tile, int first, int64_t block, const Record& record,
                const Record& next) {
  const int width = Width ? Width : tile.index->width;
  alignas(F) int8_t q8[Rows * (Width ? Width : kMaxWidth)];
  const Fold fold = fold_queries<Rows>(tile, first, block, record, width, q8);
  float* estimates = estimates_at(tile, first, block);
  const auto* next_header = reinterpret_cast<const uint8_t*>(next.header);
  const auto emit = [&](int r, int key, F dots) FOVEAL_LAMBDA {
    store(estimates + r * kBlock + key, fma(dots, splat(fold.unit[r]), splat(fold.offset[r])));
    // Fetches what lies before the next codes a little at a time: a burst would stall.
    constexpr int kKeys = larger(kLanes, 8);
    if (r == 0 && (kKeys == kLanes || key % kKeys == 0)) {
      prefetch(next_header + key / 8 * width, kKeys / 8 * width);
    }
  };
  multiply_nibbles<Rows>(record.key_codes, next.key_codes, kBlock, width, q8, emit);
  if (tile.rules.softcap) apply_cap(tile.rules.softcap, estimates, Rows * kBlock);
  summarise<Rows>(tile, first, block);
}

inline void scan(const Tile& tile, Range blocks) {
  const Index& index = *tile.index;
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    if (!is_full(tile.visible[block])) continue;
    const Record record = record_at(index, tile.head, block);
    const Record next = record_at(index, tile.head, smaller(block + 1, blocks.end - 1));
    in_groups<4>(tile.positions * tile.group, [&](auto rows, int first) {
      if (index.width == 64) {
        scan_block<64, rows.value>(tile, first, block, record, next);
      } else if (index.width == 128) {
        scan_block<128, rows.value>(tile, first, block, record, next);
      } else {
        scan_block<0, rows.value>(tile, first, block, record, next);
      }
    });
  }
}

}  // namespace foveal::FOVEAL_TARGET
