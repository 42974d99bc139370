// What is read from the 16-bit levels of a block's estimates: softmax weights, and the keys whose
// upper bounds reach a cut. All of it is integer arithmetic, on twice the lanes that floats have.
#pragma once

#include "kernels/reductions.h"

namespace foveal::FOVEAL_TARGET {

static_assert(kPickedLevel == 0);

constexpr int kWordLanes = 2 * kLanes;
constexpr int kBlockVectors = kBlock / kWordLanes;

FOVEAL_INLINE Words load(const uint16_t* p) { return read<Words>(p); }

FOVEAL_INLINE void store(uint16_t* p, Words a) {
  typedef uint16_t Unaligned __attribute__((vector_size(sizeof(Words)), aligned(2)));
  *reinterpret_cast<Unaligned*>(p) = a;  // Typed, so that the compiler knows what it can change.
}

// Each lane, clamped to [0, most] and rounded down, in both of its halves. NaN gives 0.
FOVEAL_INLINE U to_pairs(F x, float most = 65535) {
  const U whole = U(__builtin_convertvector(min(max(x, F{}), splat(most)), I));
  return whole | whole << 16;
}

FOVEAL_INLINE Words splat_pair(uint32_t pair) { return Words(U{} + pair); }

FOVEAL_INLINE F sum_pairs(Words a) { return to_float(I((U(a) & 0xFFFF) + (U(a) >> 16))); }

FOVEAL_INLINE uint16_t* levels_at(const Tile& tile, int row, int64_t block) {
  return tile.levels + (block * tile.positions * tile.group + row) * kBlock;
}

// The widest radius of any key in the block.
FOVEAL_INLINE float radius_at(const Tile& tile, int row, int64_t block) {
  const int64_t at = block * tile.summaries.stride + row;
  return tile.summaries.slope[at] * 255 + tile.summaries.floor[at];
}

// False where float32 could not hold the bound or the estimates.
template <class T>
FOVEAL_INLINE auto is_bounded(T radius) {
  return radius < 1e30f;
}

// A unit is a whole number of ticks, so a key lies a whole number of them below its block's top.
constexpr int kTickBits = 11;
constexpr int kOctave = 1 << kTickBits;

// The top key weighs 2 * kOctave - 1. Weights halve with each octave, in a straight line within it.
// Times this, they lie between 0.96 and kRoughExcess times 2^(estimate - top), less any truncation.
constexpr float kWeightUnit = 0.961f / (2 * kOctave);

// A batch is up to kCodedRows rows of a tile. These are the bits of the first `rows` of one.
FOVEAL_INLINE uint64_t batch_bits(int rows) {
  return (uint64_t(1) << smaller(rows, kCodedRows)) - 1;
}

// The rows of a batch, as they come or as a mask picks them.
struct AllRows {
  static constexpr bool kMayHavePicks = false;  // Only a scan takes them all.
  int count;

  FOVEAL_INLINE int operator[](int i) const { return i; }

  // Writes a vector of results, from number `first` on, to the rows that they belong to.
  template <class T, class V>
  FOVEAL_INLINE void put(T* array, int first, V results) const {
    write(array + first, results);
  }
};

struct SomeRows {
  static constexpr bool kMayHavePicks = true;
  int count = 0;
  int rows[kCodedRows];

  FOVEAL_INLINE explicit SomeRows(uint64_t bits) {
    for (; bits; bits &= bits - 1) rows[count++] = __builtin_ctzll(bits);
  }

  FOVEAL_INLINE int operator[](int i) const { return rows[i]; }

  template <class T, class V>
  FOVEAL_INLINE void put(T* array, int first, V results) const {
    for (int i = first; i < smaller(first + kLanes, count); ++i)
      array[rows[i]] = results[i - first];
  }
};

// The integer weights of one block's keys, for the batch from row `first` on.
class BlockWeights {
 public:
  FOVEAL_INLINE BlockWeights(const Tile& tile, int first, int64_t block)
      : summaries_(tile.summaries),
        at_(block * tile.summaries.stride + first),
        count_(smaller(tile.positions * tile.group - first, kCodedRows)),
        levels_(levels_at(tile, first, block)),
        tops_(tile.summaries.top_level + at_) {
    constexpr float kOctaves = kTickBits + 1;  // That leave no weight.
    for (int row = 0; row < count_; row += kLanes) {
      const F unit = load(summaries_.unit + at_ + row);
      write(ticks_ + row, to_pairs(unit * float(kOctave), kOctaves * kOctave));
      write(depths_ + row, to_pairs(kOctaves / unit + 1));
    }
  }

  // Calls use(key, weights of the next two vectors of keys) along a row.
  template <bool MayHavePicks, class Use>
  FOVEAL_INLINE void weigh(int row, Use use) const {
    const Words top = splat_pair(tops_[row]), ticks = splat_pair(ticks_[row]);
    const Words depth = splat_pair(depths_[row]);
    const auto weights = [&](int key) FOVEAL_LAMBDA {
      const Words levels = load(levels_ + row * kBlock + key), below = top - levels;
      const Words fall = min(below, depth) * ticks;
      const Words line = (~fall & uint16_t{kOctave - 1}) | kOctave;
      const Words result = shift_down(line, fall >> kTickBits);
      return MayHavePicks ? keep<false>(result, levels) : result;
    };
    FOVEAL_UNROLL
    for (int key = 0; key < kBlock; key += 2 * kWordLanes) {
      use(key, weights(key), weights(key + kWordLanes));
    }
  }

  // Finds these rows' tops and masses.
  template <class Rows>
  FOVEAL_INLINE void summarise(const Rows& rows) const {
    Reductions<LargestWords, kCodedRows> top_levels;
    in_fours(rows.count, [&](auto n, int first) FOVEAL_LAMBDA {
      Words tops[n.value];
      FOVEAL_UNROLL
      for (int i = 0; i < n.value; ++i) {
        const uint16_t* levels = levels_ + rows[first + i] * kBlock;
        tops[i] = load(levels);
        FOVEAL_UNROLL
        for (int key = kWordLanes; key < kBlock; key += kWordLanes) {
          tops[i] = max(load(levels + key), tops[i]);
        }
      }
      top_levels.put(first, tops);
    });
    for (int first = 0; first < rows.count; first += kLanes) {
      const U pairs = U(top_levels.get(first, rows.count));
      rows.put(tops_, first, U(LargestWords{}(F(pairs), F(pairs << 16 | pairs >> 16))));
    }
    Reductions<Sum, kCodedRows> masses;
    in_fours(rows.count, [&](auto n, int first) FOVEAL_LAMBDA {
      F sums[n.value];
      FOVEAL_UNROLL
      for (int i = 0; i < n.value; ++i) {
        Words sum = {};
        weigh<Rows::kMayHavePicks>(rows[first + i],
                                   [&](int, Words a, Words b) FOVEAL_LAMBDA { sum += a + b; });
        sums[i] = sum_pairs(sum);
      }
      masses.put(first, sums);
    });
    for (int first = 0; first < rows.count; first += kLanes) {
      rows.put(summaries_.mass + at_, first, masses.get(first, rows.count));
    }
    for (int row = 0; row < count_; row += kLanes) {
      const I level = I(read<U>(tops_ + row) >> 16);
      const F top = fma(to_float(level - kMidLevel), load(summaries_.unit + at_ + row),
                        load(summaries_.offset + at_ + row));
      store(summaries_.top + at_ + row, level != kPickedLevel ? top : -kInfinity);
    }
  }

 private:
  const Summaries& summaries_;
  const int64_t at_;
  const int count_;
  const uint16_t* const levels_;
  uint32_t* const tops_;
  // Pairs: the ticks of a level, and the levels that leave no weight but whose ticks fit 16 bits.
  alignas(F) uint32_t ticks_[kCodedRows], depths_[kCodedRows];
};

// Finds the coded keys of a block whose upper bounds reach a cut.
class Reach {
 public:
  // `cuts` has one for each of the tile's rows, padded to whole vectors.
  FOVEAL_INLINE Reach(const Tile& tile, int64_t block, const float* cuts)
      : levels_(levels_at(tile, 0, block)),
        bars_(tile.bars),
        slopes_(tile.bars + tile.summaries.stride) {
    const Summaries& s = tile.summaries;
    for (int row = 0; row < tile.positions * tile.group; row += kLanes) {
      const int64_t at = block * s.stride + row;
      const F inverse = 1.f / load(s.unit + at);
      const F gap = load(cuts + row) - load(s.floor + at) - load(s.offset + at);
      // In levels. The bar is lowered by two, for the truncation of radii and for float error.
      write(bars_ + row, to_pairs(gap * inverse + float(kMidLevel - 2)));
      write(slopes_ + row, to_pairs(load(s.slope + at) * inverse * 256.f + 1.f));
    }
    const uint8_t* residuals = record_at(*tile.index, tile.head, block).residuals;
    FOVEAL_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      residuals_[v] = Words(load_byte_pairs(residuals + v * kWordLanes)) << 8;
    }
  }

  // Returns the keys that reach the cut of any of these rows, and marks them as picked in all.
  FOVEAL_INLINE KeySet take(int first, int rows) const {
    Words over[kBlockVectors] = {};
    for (int row = first; row < first + rows; ++row) {
      const Words bar = splat_pair(bars_[row]), slope = splat_pair(slopes_[row]);
      FOVEAL_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        over[v] |= excess(load(at(row, v)), excess(bar, high_product(residuals_[v], slope)));
      }
    }
    for (int row = first; row < first + rows; ++row) {
      FOVEAL_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        store(at(row, v), keep<true>(load(at(row, v)), over[v]));
      }
    }
    KeySet keys = {};
    FOVEAL_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      keys.words[v * kWordLanes / 64] |= uint64_t(nonzero_bits(over[v])) << v * kWordLanes % 64;
    }
    return keys;
  }

 private:
  FOVEAL_INLINE uint16_t* at(int row, int vector) const {
    return levels_ + row * kBlock + vector * kWordLanes;
  }

  uint16_t* const levels_;
  uint32_t *const bars_, *const slopes_;  // Pairs.
  Words residuals_[kBlockVectors];
};

}  // namespace foveal::FOVEAL_TARGET
