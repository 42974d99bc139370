// Step 1: estimate every score from the key codes, and bound each estimate's error.
//
// A key is middle + step * (code - 7.5 + e), where the norm of e is its stored residual. The folded
// query q * step is unit * q8 + d, with q8 in int8. So its score is
//   q.middle + unit * q8.(code - 7.5)    the estimate
//   + (q * step).e + d.(code - 7.5)      each bounded by Cauchy-Schwarz.
// A soft cap brings no two numbers further apart, so the bound holds for a capped estimate too.
//
// Each stage takes all rows before the next begins, so that none waits for a sum across lanes.
#pragma once

#include "kernels/levels.h"
#include "kernels/nibbles.h"
#include "kernels/rows.h"

namespace foveal::FOVEAL_TARGET {

// A float32 dot product, with the steps before and after it, errs by less than this times the sum
// of its terms' magnitudes. It is several times the textbook bound, to cover the bounds' own
// rounding too.
FOVEAL_INLINE float float_error(int width) { return (width / smaller(kLanes, 8) + 32) * 0x1p-22f; }

constexpr int kBlocksAhead = 2;  // How far the prefetches of records run.

// To the nearest whole number, below 2^22. Larger ones stay whole, within a part in 2^22.
FOVEAL_INLINE F nearest(F x) { return x + 0x1.8p23f - 0x1.8p23f; }

// A batch of rows' scan of one block. Width is the index's, or 0 where it is not known at compile
// time.
template <int Width>
class BlockScan {
 public:
  FOVEAL_INLINE BlockScan(const Tile& tile, int first, int64_t block)
      : tile_(tile),
        record_(record_at(*tile.index, tile.head, block)),
        block_(block),
        at_(block * tile.summaries.stride + first),
        first_(first),
        rows_(smaller(tile.positions * tile.group - first, kCodedRows)) {}

  // Meanwhile it fetches what a scan reads of a later record.
  FOVEAL_INLINE void run(const Record& later) {
    Prefetcher ahead(later.header, record_bytes(width()) - value_bytes(width()));
    const int share = width() / 8;  // Lines for each stage. The product fetches most of the rest.
    ahead.fetch(share);
    in_fours(rows_, [&](auto n, int row) FOVEAL_LAMBDA { measure<n.value>(row); });
    ahead.fetch(share);
    for (int row = 0; row < rows_; row += kLanes) choose_units(row);
    ahead.fetch(share);
    in_fours(rows_, [&](auto n, int row) FOVEAL_LAMBDA { round<n.value>(row); });
    ahead.fetch(share);
    for (int row = 0; row < rows_; row += kLanes) bound(row);
    ahead.fetch(share);
    multiply(ahead);
    ahead.finish();
    if (tile_.rules.softcap) {
      for (int row = 0; row < rows_; ++row) cap(row);
    }
    if (tile_.threshold > 0) BlockWeights(tile_, first_, block_).summarise(AllRows{rows_});
  }

 private:
  FOVEAL_INLINE int width() const { return Width ? Width : tile_.index->width; }

  // Finds the sizes of the folded queries, and the scores at the middle of the block.
  template <int Rows>
  FOVEAL_INLINE void measure(int row) {
    const float* queries = tile_.queries + (first_ + row) * width();
    F peaks[Rows] = {}, norms[Rows] = {}, offsets[Rows] = {};
    for (int c = 0; c < width(); c += kLanes) {
      const F step = load(record_.key_step + c);
      const F middle = fma(step, splat(kMidCode), load(record_.key_min + c));
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const F q = load(queries + r * width() + c), folded = q * step;
        peaks[r] = max(abs(folded), peaks[r]);
        norms[r] = fma(folded, folded, norms[r]);
        offsets[r] = fma(q, middle, offsets[r]);
      }
    }
    peaks_.put(row, peaks);
    squares_.put(row, norms);
    offsets_.put(row, offsets);
  }

  FOVEAL_INLINE void choose_units(int row) {
    const F norm = sqrt(squares_.get(row, rows_)) + 1e-17f;  // For squares that underflowed.
    // Half the channels total at most sqrt(width / 2) times the norm, and rounding adds 1/2 to
    // each.
    const F for_sums = norm * (__builtin_sqrtf(width() / 2) / (kInt8Budget - width() / 4 - 1));
    F unit = max(peaks_.get(row, rows_) * (1.f / 127), for_sums);
    if (tile_.threshold > 0) unit = nearest(unit * float(kOctave) + 0.501f) * (1.f / kOctave);
    store(tile_.summaries.unit + at_ + row, unit);
    store(tile_.summaries.slope + at_ + row,
          norm * (record_.header->residual_max * (1.001f / 255)));
    store(inverses_ + row, 1.f / unit);
  }

  // Rounds the folded queries to int8.
  template <int Rows>
  FOVEAL_INLINE void round(int row) {
    const float* queries = tile_.queries + (first_ + row) * width();
    F totals[Rows] = {}, lost[Rows] = {};
    for (int c = 0; c < width(); c += kWidthUnit) {
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Run run;
        FOVEAL_UNROLL
        for (int i = 0; i < kRunVectors; ++i) {
          const int at = c + i * kLanes;
          const F scaled =
              load(queries + r * width() + at) * load(record_.key_step + at) * inverses_[row + r];
          run[i] = round_to_int(scaled);
          const F rounded = to_float(run[i]), d = scaled - rounded;
          totals[r] += rounded;
          lost[r] = fma(d, d, lost[r]);
        }
        store_int8(q8_ + (row + r) * width() + c, run);
      }
    }
    squares_.put(row, lost);
    totals_.put(row, totals);
  }

  // Bounds what that rounding lost, and centres the codes.
  FOVEAL_INLINE void bound(int row) {
    const Summaries& s = tile_.summaries;
    const BlockHeader& header = *record_.header;
    const F unit = load(s.unit + at_ + row);
    store(s.floor + at_ + row,
          sqrt(squares_.get(row, rows_)) * unit * header.code_norm +
              float_error(width()) * load(tile_.query_norms + first_ + row) * header.key_norm +
              kCapError * tile_.rules.softcap);
    // Centred, a product is at most half of what two int16 hold, so its level is above 0.
    const F centre = totals_.get(row, rows_) * kMidCode, whole = nearest(centre);
    store(s.offset + at_ + row, fma(whole - centre, unit, offsets_.get(row, rows_)));
    write(shifts_ + row, to_pairs(float(kMidLevel) - whole));
  }

  FOVEAL_INLINE void multiply(Prefetcher& ahead) {
    constexpr int kKeys = kProductVectors * kLanes;
    uint16_t* levels = levels_at(tile_, first_, block_);
    for (int key = 0; key < kBlock; key += kKeys) {
      multiply_nibbles<kProductVectors, Width>(
          record_.key_codes, key, width(), q8_, rows_, ahead,
          [levels = levels + key, shifts = shifts_](int64_t row, const I(&sums)[kProductVectors])
              FOVEAL_LAMBDA {
                FOVEAL_UNROLL
                for (int v = 0; v < kProductVectors; v += 2) {
                  store(levels + row * kBlock + v * kLanes,
                        narrow(sums[v], sums[v + 1]) + splat_pair(shifts[row]));
                }
              });
    }
  }

  // Capped estimates lie no further from the capped offset, so they fit levels of the same unit.
  void cap(int row) const {
    const Summaries& s = tile_.summaries;
    const float unit = s.unit[at_ + row], offset = s.offset[at_ + row];
    uint16_t* levels = levels_at(tile_, first_ + row, block_);
    float scores[kBlock + kLanes];
    for (int key = 0; key < kBlock; ++key) scores[key] = offset + unit * (levels[key] - kMidLevel);
    store(scores + kBlock, splat(offset));
    apply_cap(tile_.rules.softcap, scores, kBlock + 1);
    const auto rounded = [&](int key) FOVEAL_LAMBDA {
      const F level = (load(scores + key) - scores[kBlock]) / unit + float(kMidLevel);
      return round_to_int(min(max(level, splat(kPickedLevel + 1)), splat(65535)));
    };
    for (int key = 0; key < kBlock; key += kWordLanes) {
      store(levels + key, narrow(rounded(key), rounded(key + kLanes)));
    }
    s.offset[at_ + row] = scores[kBlock];
    s.floor[at_ + row] += unit;
  }

  const Tile& tile_;
  const Record record_;
  const int64_t block_, at_;
  const int first_, rows_;
  alignas(64) int8_t q8_[kCodedRows * (Width ? Width : kMaxWidth)];
  Reductions<Largest, kCodedRows> peaks_;
  Reductions<Sum, kCodedRows> squares_, offsets_, totals_;
  alignas(F) float inverses_[kCodedRows];
  alignas(F) uint32_t shifts_[kCodedRows];  // Pairs, which turn products into levels.
};

template <int Width>
void scan_blocks(const Tile& tile, Range blocks) {
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    if (!is_full(tile.visible[block])) continue;
    const Record later =
        record_at(*tile.index, tile.head, smaller(block + kBlocksAhead, blocks.end - 1));
    for (int first = 0; first < tile.positions * tile.group; first += kCodedRows) {
      BlockScan<Width>(tile, first, block).run(later);
    }
  }
}

inline void scan(const Tile& tile, Range blocks) {
  with_products(tile.positions * tile.group, [&] {
    with_width(tile.index->width, [&](auto width) { scan_blocks<width.value>(tile, blocks); });
  });
}

}  // namespace foveal::FOVEAL_TARGET
