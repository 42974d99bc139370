// Step 3: one softmax over all keys. Picks give their exact values, other keys their 4-bit codes,
// and the lightest blocks only their mean.
#pragma once

#include "kernels/scan.h"

namespace foveal::FOVEAL_TARGET {

// Spans share out picks in runs of this many. So the first span usually takes all, while the values
// that scoring fetched are still in the cache.
constexpr int kSharedPicks = 4 * kBlock;

// Adds the part of each position's picks that goes with these blocks.
inline void attend_picks(const Tile& tile, Range blocks, const Partial& out) {
  const int64_t all = tile.first / kBlock;
  for (int position = 0; position < tile.positions; ++position) {
    const Picks& picks = tile.picks[position];
    const int first_row = position * tile.group;
    const auto first_of = [&](int64_t block) {
      return (picks.count * block / all + kSharedPicks - 1) / kSharedPicks * kSharedPicks;
    };
    const int64_t end = smaller(first_of(blocks.end), picks.count);
    for (int64_t start = first_of(blocks.begin); start < end; start += kBlock) {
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

// Some rows' sum of one block's coded values, with weights rounded to 7 bits. They are added as
// offsets from the block's mean, which carries the unrounded mass.
class CodedValues {
 public:
  // Takes the rows from `first` on whose bits are set.
  FOVEAL_INLINE CodedValues(const Tile& tile, int first, uint64_t bits, int64_t block)
      : tile_(tile), first_(first), block_(block), rows_(bits), weights_(tile, first, block) {
    for (int row = 0; row < smaller(tile.positions * tile.group - first, kCodedRows); row += kLanes)
      choose_scales(row);
  }

  FOVEAL_INLINE void add_to(float* totals, const uint8_t* next_codes) {
    Reductions<Sum, kCodedRows> sums;
    in_fours(rows_.count, [&](auto n, int first) FOVEAL_LAMBDA {
      F parts[n.value];
      FOVEAL_UNROLL
      for (int i = 0; i < n.value; ++i) parts[i] = round(first + i);
      sums.put(first, parts);
    });
    for (int i = 0; i < rows_.count; i += kLanes) store(byte_sums_ + i, sums.get(i, rows_.count));
    const int width = tile_.index->width;
    constexpr int kChannels = kProductVectors * kLanes;
    int c = 0;
    for (; c + kChannels <= width; c += kChannels) add<kProductVectors>(c, totals, next_codes);
    if constexpr (kChannels > kWidthUnit) {
      for (; c < width; c += kWidthUnit) add<kRunVectors>(c, totals, next_codes);
    }
  }

 private:
  static constexpr float kScaleUnit = 1 << 15;  // Of `rounded_product`.

  FOVEAL_INLINE void choose_scales(int row) {
    const Summaries& s = tile_.summaries;
    const int64_t at = block_ * s.stride + first_ + row;
    // Rounding adds at most 1/2 to each of half the block.
    constexpr float kBudget = (kInt8Budget - kBlock / 4 - 1) * kScaleUnit;
    const F mass = load(s.mass + at);
    const U scales = to_pairs(kBudget / mass, 127 * kScaleUnit / (2 * kOctave));
    write(scales_ + row, scales);
    store(units_ + row, load(s.weight + at) * load(tile_.gains + first_ + row) * kScaleUnit /
                            (mass * to_float(I(scales >> 16))));
  }

  // Writes the bytes of the i-th row that is taken, and returns each lane's sum of them.
  FOVEAL_INLINE F round(int i) {
    const Words scale = splat_pair(scales_[rows_[i]]);
    Words total = {};
    weights_.weigh<true>(rows_[i], [&](int key, Words a, Words b) FOVEAL_LAMBDA {
      a = rounded_product(a, scale), b = rounded_product(b, scale);
      total += a + b;
      write(bytes_ + i * kBlock + key, narrow(a, b));
    });
    return sum_pairs(total);
  }

  template <int Vectors>
  FOVEAL_INLINE void add(int channel, float* totals, const uint8_t* next_codes) const {
    const Record record = record_at(*tile_.index, tile_.head, block_);
    const int width = tile_.index->width;
    float lows[Vectors * kLanes];
    for (int c = 0; c < Vectors * kLanes; c += kLanes) {
      store(lows + c, load(record.value_min + channel + c) - load(record.value_mean + channel + c));
    }
    totals += first_ * width + channel;
    multiply_nibbles<Vectors, Vectors == kProductVectors ? kBlock : 0>(
        record.value_codes, next_codes, channel, kBlock, bytes_, rows_.count,
        [this, totals, width, &lows, steps = record.value_step + channel](
            int i, const I(&sums)[Vectors]) FOVEAL_LAMBDA {
          float* total = totals + rows_[i] * width;
          const F unit = splat(units_[rows_[i]]), byte_sum = splat(byte_sums_[i]);
          FOVEAL_UNROLL
          for (int c = 0; c < Vectors * kLanes; c += kLanes) {
            const F offset =
                fma(to_float(sums[c / kLanes]), load(steps + c), load(lows + c) * byte_sum);
            store(total + c, fma(offset, unit, load(total + c)));
          }
        });
  }

  const Tile& tile_;
  const int first_;
  const int64_t block_;
  const SomeRows rows_;
  const BlockWeights weights_;
  // For every row of the batch.
  alignas(F) uint32_t scales_[kCodedRows];  // Pairs.
  alignas(F) float units_[kCodedRows];      // The weight of 1 in a byte.
  // For the rows that are taken.
  alignas(64) int8_t bytes_[kCodedRows * kBlock];
  float byte_sums_[kCodedRows];
};

// Adds the coded values of `count` blocks from `start` on, for kCodedRows rows from `first` on.
// Marks the blocks that are heavy for any of them.
inline void attend_heavy(const Tile& tile, int first, int64_t start, int count, bool* is_heavy,
                         float* totals) {
  const int rows = smaller(tile.positions * tile.group - first, kCodedRows);
  BlockRows heavy[kBlock];
  int listed = 0;
  for (int i = 0; i < count; ++i) {
    const float* weights = tile.summaries.weight + (start + i) * tile.summaries.stride + first;
    uint64_t bits = 0;
    for (int row = 0; row < rows; row += kLanes) {
      bits |= uint64_t(lane_bits(load(weights + row) > load(tile.cutoffs + first + row))) << row;
    }
    bits &= (uint64_t(1) << rows) - 1;
    heavy[listed] = {start + i, bits};
    listed += bits != 0;
    is_heavy[i] |= bits != 0;
  }
  for (int i = 0; i < listed; ++i) {
    const auto& later = heavy[smaller(i + 1, listed - 1)];
    const Record next = record_at(*tile.index, tile.head, later.block);
    prefetch(next.value_min, 2 * tile.index->width * sizeof(float));
    prefetch_levels(tile, first, later);
    CodedValues(tile, first, heavy[i].rows, heavy[i].block).add_to(totals, next.value_codes);
  }
}

// Adds the coded keys of `count` blocks from `start` on, at most kBlock of them.
inline void attend_blocks(const Tile& tile, int64_t start, int count, const Partial& out) {
  const int rows = tile.positions * tile.group, stride = tile.summaries.stride;
  const float* weights = tile.summaries.weight + start * stride;
  for (int row = 0; row < rows; row += kLanes) {
    F total = {};
    for (int i = 0; i < count; ++i) total += load(weights + i * stride + row);
    for (int i = 0; i < smaller(rows - row, kLanes); ++i) out.sum[row + i] += total[i];
  }
  const float* means[kBlock];
  for (int i = 0; i < count; ++i)
    means[i] = record_at(*tile.index, tile.head, start + i).value_mean;
  add_weighted(means, count, {weights, 1, stride}, rows, tile.index->width, out.total);

  bool is_heavy[kBlock] = {};
  for (int first = 0; first < rows; first += kCodedRows) {
    attend_heavy(tile, first, start, count, is_heavy, out.total);
  }
  for (int i = 0; i < count; ++i) *out.value_blocks += is_heavy[i];
}

inline void attend(const Tile& tile, Range blocks, const Partial& out) {
  const int rows = tile.positions * tile.group;
  clear(out, rows, tile.index->width);
  *out.value_blocks = 0;
  for (int row = 0; row < rows; ++row) out.max[row] = tile.maxima[row];
  attend_picks(tile, blocks, out);
  for (int64_t start = blocks.begin; start < blocks.end; start += kBlock) {
    attend_blocks(tile, start, int(smaller<int64_t>(blocks.end - start, kBlock)), out);
  }
}

}  // namespace foveal::FOVEAL_TARGET
