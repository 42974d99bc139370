// Step 3: one softmax over all keys. Picks give their exact values, other keys their 4-bit codes,
// and the lightest blocks only their mean.
#pragma once

#include "kernels/scan.h"

namespace foveal::FOVEAL_TARGET {

// Adds the part of each position's picks that goes with these blocks.
inline void attend_picks(const Tile& tile, Range blocks, const Partial& out) {
  const int64_t all = tile.first / kBlock;
  for (int position = 0; position < tile.positions; ++position) {
    const Picks& picks = tile.picks[position];
    const int first_row = position * tile.group;
    const int64_t chunks = blocks_for(picks.count);
    for (int64_t chunk = chunks * blocks.begin / all; chunk < chunks * blocks.end / all; ++chunk) {
      const int64_t start = chunk * kBlock;
      const int count = int(smaller<int64_t>(picks.count - start, kBlock));
      for (int g = 0; g < tile.group; ++g) {
        out.sum[first_row + g] +=
            sum(exponentiate(picks.scores + g * picks.stride + start, count,
                             tile.maxima[first_row + g], out.scratch + g * kBlock));
      }
      add_exact_values(tile, picks.places + start, count, out.scratch,
                       out.total + first_row * tile.index->width);
    }
  }
}

// Adds a block's coded values for the listed rows, with weights rounded to 7 bits. They are added
// as offsets from the block's mean, which carries the unrounded mass.
template <int Rows>
void add_coded_values(const Tile& tile, const int* rows, int64_t block, const uint8_t* next_codes,
                      const Partial& out) {
  const Record record = record_at(*tile.index, tile.head, block);
  const int width = tile.index->width;
  alignas(F) int8_t levels[Rows * kBlock];
  float units[Rows], *totals[Rows];
  F level_sums[Rows];
  for (int r = 0; r < Rows; ++r) {
    const int64_t at = rows[r] * tile.summaries.stride + block;
    const float* estimates = estimates_at(tile, rows[r], block);
    const float top = tile.summaries.top[at];
    // Rounding adds at most 1/2 to each of half the block.
    const float scale = smaller((kInt8Budget - kBlock / 4 - 1) / tile.summaries.mass[at], 127.f);
    I total = {};
    for (int key = 0; key < kBlock; key += kWidthUnit) {
      Run run;
      FOVEAL_UNROLL
      for (int i = 0; i < kRunVectors; ++i) {
        run[i] = round_to_int(rough_exp2(load(estimates + key + i * kLanes) - top) * scale);
        total += run[i];
      }
      store_int8(levels + r * kBlock + key, run);
    }
    units[r] = tile.summaries.share[at] * tile.gains[rows[r]] / scale;
    level_sums[r] = to_float(total);
    totals[r] = out.total + rows[r] * width;
  }
  const F4 sums = sum_each(level_sums);
  multiply_nibbles<Rows>(record.value_codes, next_codes, width, kBlock, levels,
                         [&](int r, int c, F dots) FOVEAL_LAMBDA {
                           const F low = load(record.value_min + c) - load(record.value_mean + c);
                           const F offset = fma(dots, load(record.value_step + c), low * sums[r]);
                           store(totals[r] + c, fma(offset, splat(units[r]), load(totals[r] + c)));
                         });
}

// Adds the coded keys of `count` blocks from `first` on, at most kBlock of them.
inline void attend_blocks(const Tile& tile, int64_t first, int count, const Partial& out) {
  const Index& index = *tile.index;
  const int rows = tile.positions * tile.group;
  float* masses = out.scratch;  // [rows][kBlock]
  int* heavy_rows = reinterpret_cast<int*>(masses + rows * kBlock);
  int is_heavy[kBlock] = {};
  for (int row = 0; row < rows; ++row) {
    const int64_t at = row * tile.summaries.stride + first;
    const float cutoff = tile.cutoffs[row];
    float total = 0;
    for (int i = 0; i < count; ++i) {
      const float mass = tile.summaries.share[at + i] * tile.summaries.mass[at + i];
      masses[row * kBlock + i] = mass;
      is_heavy[i] |= mass > cutoff;
      total += mass;
    }
    out.sum[row] += total;
  }

  const float* means[kBlock];
  int heavy[kBlock], heavy_count = 0;
  for (int i = 0; i < count; ++i) {
    means[i] = record_at(index, tile.head, first + i).value_mean;
    heavy[heavy_count] = i;
    heavy_count += is_heavy[i];
  }
  *out.value_blocks += heavy_count;
  add_weighted(means, count, masses, rows, index.width, out.total);

  for (int h = 0; h < heavy_count; ++h) {
    const int64_t block = first + heavy[h];
    const Record next = record_at(index, tile.head, first + heavy[smaller(h + 1, heavy_count - 1)]);
    prefetch(next.value_min, 2 * index.width * sizeof(float));
    int listed = 0;
    for (int row = 0; row < rows; ++row) {
      heavy_rows[listed] = row;
      listed += masses[row * kBlock + heavy[h]] > tile.cutoffs[row];
    }
    in_groups<4>(listed, [&](auto size, int i) {
      add_coded_values<size.value>(tile, heavy_rows + i, block, next.value_codes, out);
    });
  }
}

inline void attend(const Tile& tile, Range blocks, const Partial& out) {
  const int rows = tile.positions * tile.group;
  clear(out, rows, tile.index->width);
  *out.value_blocks = 0;
  for (int row = 0; row < rows; ++row) out.max[row] = tile.maxima[row];
  for (int64_t first = blocks.begin; first < blocks.end; first += kBlock) {
    attend_blocks(tile, first, int(smaller<int64_t>(blocks.end - first, kBlock)), out);
  }
  attend_picks(tile, blocks, out);
}

}  // namespace foveal::FOVEAL_TARGET
