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
        const float* scores = picks.scores + g * picks.stride + start;
        const int row = first_row + g;
        out.sum[row] +=
            sum(exponentiate(scores, count, tile.maxima[row], out.scratch + g * kBlock));
        if (out.peaks) raise_peak(tile, picks.tokens + start, scores, count, out.peaks[row]);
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

  FOVEAL_INLINE void round() {
    Reductions<Sum, kCodedRows> sums;
    in_fours(rows_.count, [&](auto n, int first) FOVEAL_LAMBDA {
      F parts[n.value];
      FOVEAL_UNROLL
      for (int i = 0; i < n.value; ++i) parts[i] = round_row(first + i);
      sums.put(first, parts);
    });
    for (int i = 0; i < rows_.count; i += kLanes) store(byte_sums_ + i, sums.get(i, rows_.count));
  }

  FOVEAL_INLINE void add_to(float* totals, Prefetcher& ahead) const {
    const int width = tile_.index->width;
    constexpr int kChannels = kProductVectors * kLanes;
    int c = 0;
    for (; c + kChannels <= width; c += kChannels) add<kProductVectors>(c, totals, ahead);
    if constexpr (kChannels > kWidthUnit) {
      for (; c < width; c += kWidthUnit) add<kRunVectors>(c, totals, ahead);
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
  FOVEAL_INLINE F round_row(int i) {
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
  FOVEAL_INLINE void add(int channel, float* totals, Prefetcher& ahead) const {
    const Record record = record_at(*tile_.index, tile_.head, block_);
    const int width = tile_.index->width;
    float lows[Vectors * kLanes];
    for (int c = 0; c < Vectors * kLanes; c += kLanes) {
      store(lows + c, load(record.value_min + channel + c) - load(record.value_mean + channel + c));
    }
    totals += first_ * width + channel;
    multiply_nibbles<Vectors, Vectors == kProductVectors ? kBlock : 0>(
        record.value_codes, channel, kBlock, bytes_, rows_.count, ahead,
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

// The blocks of a span that are heavy for some of a batch of rows.
class HeavyBlocks {
 public:
  // Starts to fetch the first of them. With `looks_on`, it will also fetch the next span's.
  HeavyBlocks(const Tile& tile, int first, Range blocks, bool looks_on)
      : tile_(tile), first_(first) {
    int64_t block = blocks.begin;
    while (block < blocks.end) list(block++);
    count_ = listed_;
    const int64_t end = looks_on ? smaller(block + kBlock, tile.first / kBlock) : block;
    while (block < end && listed_ < count_ + kBlocksAhead) list(block++);
    for (int i = 0; i < smaller(kBlocksAhead, listed_); ++i) {
      prefetch(record(i).value_min, value_bytes(tile.index->width));
    }
  }

  int count() const { return count_; }

  void add_to(float* totals) const {
    const int share = tile_.index->width * 3 / 16;  // Lines to fetch for each stage.
    for (int i = 0; i < count_; ++i) {
      const Record later = record(smaller(i + kBlocksAhead, listed_ - 1));
      Prefetcher ahead(later.value_min, value_bytes(tile_.index->width));
      ahead.fetch(share);
      CodedValues values(tile_, first_, heavy_[i].rows, heavy_[i].block);
      ahead.fetch(share);
      values.round();
      ahead.fetch(share);
      values.add_to(totals, ahead);
      ahead.finish();
    }
  }

 private:
  FOVEAL_INLINE Record record(int i) const {
    return record_at(*tile_.index, tile_.head, heavy_[i].block);
  }

  FOVEAL_INLINE void list(int64_t block) {
    const int rows = smaller(tile_.positions * tile_.group - first_, kCodedRows);
    const float* weights = tile_.summaries.weight + block * tile_.summaries.stride + first_;
    uint64_t bits = 0;
    for (int row = 0; row < rows; row += kLanes) {
      bits |= uint64_t(lane_bits(load(weights + row) > load(tile_.cutoffs + first_ + row))) << row;
    }
    bits &= batch_bits(rows);
    heavy_[listed_] = {block, bits};
    listed_ += bits != 0;
  }

  const Tile& tile_;
  const int first_;
  struct {
    int64_t block;
    uint64_t rows;
  } heavy_[kSpanBlocks + kBlocksAhead];
  int count_, listed_ = 0;
};

// Adds each block's weight to the rows' sums, and its mean to their totals.
inline void attend_means(const Tile& tile, Range blocks, const Partial& out) {
  const int rows = tile.positions * tile.group, stride = tile.summaries.stride;
  const int count = int(blocks.end - blocks.begin);
  const float* weights = tile.summaries.weight + blocks.begin * stride;
  for (int row = 0; row < rows; row += kLanes) {
    F total = {};
    for (int i = 0; i < count; ++i) total += load(weights + i * stride + row);
    for (int i = 0; i < smaller(rows - row, kLanes); ++i) out.sum[row + i] += total[i];
  }
  const float* means[kSpanBlocks];
  for (int i = 0; i < count; ++i) {
    means[i] = record_at(*tile.index, tile.head, blocks.begin + i).value_mean;
  }
  add_weighted(means, count, {weights, 1, stride}, rows, tile.index->width, out.total);
}

inline void attend(const Tile& tile, Range blocks, const Partial& out) {
  const int rows = tile.positions * tile.group;
  const HeavyBlocks heavy(tile, 0, blocks, out.looks_on);
  clear(out, rows, tile.index->width);
  for (int row = 0; row < rows; ++row) out.max[row] = tile.maxima[row];
  attend_picks(tile, blocks, out);
  attend_means(tile, blocks, out);
  *out.value_blocks = heavy.count();
  with_products(rows, [&] {
    heavy.add_to(out.total);
    for (int first = kCodedRows; first < rows; first += kCodedRows) {
      const HeavyBlocks more(tile, first, blocks, false);
      more.add_to(out.total);
      *out.value_blocks = larger<int64_t>(more.count(), *out.value_blocks);
    }
  });
}

}  // namespace foveal::FOVEAL_TARGET
