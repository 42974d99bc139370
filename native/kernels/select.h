// Step 2: pick the keys that one position's heads attend exactly.
//
// A key stays coded only if its upper bound is below threshold * Z-, where Z- is a true lower bound
// on the softmax normaliser. That is the whole of the recall promise.
#pragma once

#include "kernels/scan.h"

namespace foveal::FOVEAL_TARGET {

// Taken off log2(Z-), for the error of its exponentials and of summing millions of them.
constexpr float kSumMargin = 1.f / 64;

// The blocks seen only as their mean hold at most this many thresholds of weight together.
constexpr float kMeanBudget = 0.5f;
constexpr float kMaxGain = 2;

template <int Bytes>
struct MagnitudeBits {
  using Vector = I;
  static constexpr int32_t kMask = 0x7FFFFFFF;
};

template <>
struct MagnitudeBits<2> {
  using Vector = int16_t __attribute__((vector_size(2 * smaller(2 * kLanes, kWidthUnit))));
  static constexpr int16_t kMask = 0x7FFF;
};

// A bound on the norm of each of the listed keys. Magnitudes order as their bits do, so it needs no
// conversion.
inline float bound_norms(const Tile& tile, const uint32_t* places, int64_t count) {
  const Index& index = *tile.index;
  const float magnitude = with_storage(index.storage, [&](auto type) {
    using T = decltype(type);
    using Bits = typename MagnitudeBits<sizeof(T)>::Vector;
    constexpr int kCount = sizeof(Bits) / sizeof(T);
    Bits peak = {};
    for (int64_t i = 0; i < count; ++i) {
      const T* key = key_row<T>(index, tile.head, places[i]);
      for (int c = 0; c < index.width; c += kCount) {
        peak = kLarger(read<Bits>(key + c) & MagnitudeBits<sizeof(T)>::kMask, peak);
      }
    }
    T lanes[kCount];
    write(lanes, peak);
    const F first = load(lanes), last = load(lanes + kCount - kLanes);
    return lane_bits((first != first) | (last != last)) ? kInfinity : largest(max(first, last));
  });
  return magnitude * __builtin_sqrtf(float(index.width));
}

// The lanes of its vectors are rows, so each row's sums are taken block by block in any tile.
class Selection {
 public:
  explicit Selection(const Tile& tile)
      : tile_(tile),
        summaries_(tile.summaries),
        rows_(tile.positions * tile.group),
        group_inverse_(65535 / tile.group + 1),
        blocks_(tile.first / kBlock) {}

  void run(float max_value_step) {
    for (int row = 0; row < summaries_.stride; ++row) {
      tile_.pick_tops[row] = -kInfinity;
      tile_.pick_masses[row] = tile_.score_errors[row] = 0;
    }
    const float coded_norm = pick_uncoded(max_value_step);
    score_first_picks();
    bound_score_errors(coded_norm);
    pick_unbounded();
    // The estimated normaliser finds nearly all picks, whose exact mass then makes Z- tight.
    pick_reaching(false);
    pick_reaching(true);  // More picks only raise Z-, so this round is the last.
    for (int row = 0; row < rows_; row += kLanes) plan_values(row);
  }

 private:
  int64_t at(int64_t block, int row) const { return block * summaries_.stride + row; }

  // Which lanes of the vector at `row` are rows.
  unsigned lanes_from(int row) const { return (1u << smaller(rows_ - row, kLanes)) - 1; }

  FOVEAL_INLINE F radii(int64_t at) const {
    return fma(load(summaries_.slope + at), splat(255), load(summaries_.floor + at));
  }

  void drop_block(int64_t block, int first, int rows) {
    for (int64_t i = at(block, first); i < at(block, first + rows); ++i) {
      summaries_.top[i] = -kInfinity;
      summaries_.top_level[i] = kPickedLevel;
      summaries_.mass[i] = summaries_.slope[i] = summaries_.floor[i] = 0;
    }
  }

  static void add_picks(Picks& picks, KeySet keys, int64_t block, int64_t limit = kBlock) {
    picks.count += list_tokens(keys, block, limit, picks.tokens + picks.count);
  }

  // Takes the blocks whose codes will do for no query, and the positions' own. So each position's
  // picks begin with those of the one before. Returns a bound on the other keys' norms.
  float pick_uncoded(float max_value_step) {
    Picks& last = tile_.picks[tile_.positions - 1];
    last.count = 0;
    float norm = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      const BlockHeader& header = *record_at(*tile_.index, tile_.head, block).header;
      if (is_full(tile_.visible[block]) && header.value_step <= max_value_step) {
        norm = larger(header.key_norm, norm);
      } else {
        add_picks(last, tile_.visible[block], block);
        drop_block(block, 0, rows_);
      }
    }
    add_picks(last, tile_.visible[blocks_], blocks_, tile_.first % kBlock + tile_.positions);
    int64_t count = last.count;
    for (int position = tile_.positions - 1; position >= 0; --position) {
      Picks& picks = tile_.picks[position];
      count -= count > 0 && last.tokens[count - 1] > tile_.first + position;
      if (&picks != &last) __builtin_memcpy(picks.tokens, last.tokens, count * sizeof(uint32_t));
      picks.count = count;
      picks.scored = 0;
    }
    return norm;
  }

  void bound_score_errors(float norm) {
    int64_t known = 0;
    for (int position = 0; position < tile_.positions; ++position) {
      const Picks& picks = tile_.picks[position];
      norm = larger(bound_norms(tile_, picks.places + known, picks.count - known), norm);
      known = picks.count;
      for (int row = position * tile_.group; row < (position + 1) * tile_.group; ++row) {
        tile_.score_errors[row] = float_error(tile_.index->width) * tile_.query_norms[row] * norm +
                                  kCapError * tile_.rules.softcap;
      }
    }
  }

  void pick_unbounded() {
    for (int64_t block = 0; block < blocks_; ++block) {
      for (int row = 0; row < rows_; row += kLanes) {
        while (const unsigned bits =
                   ~lane_bits(is_bounded(radii(at(block, row)))) & lanes_from(row)) {
          const int position = (row + __builtin_ctz(bits)) / tile_.group;
          add_picks(tile_.picks[position], tile_.visible[block], block);
          drop_block(block, position * tile_.group, tile_.group);
        }
      }
    }
    score_new_picks();
  }

  void fetch_new_picks(const Picks& picks) const {
    if (!tile_.index->pager || picks.count == picks.scored) return;
    fetch_rows(*tile_.index, tile_.head, picks.tokens + picks.scored, picks.count - picks.scored,
               picks.places + picks.scored);
  }

  // All rows score the last position's picks together, and each keeps the scores of its own.
  void score_first_picks() {
    for (int position = 0; position < tile_.positions; ++position)
      fetch_new_picks(tile_.picks[position]);
    const Picks& last = tile_.picks[tile_.positions - 1];
    score_exactly(tile_, 0, rows_, last.places, last.count, tile_.picks->scores, last.stride);
    for (int position = 0; position < tile_.positions; ++position) keep_scores(position);
  }

  void score_new_picks() {
    for (int position = 0; position < tile_.positions; ++position) {
      const Picks& picks = tile_.picks[position];
      if (picks.count == picks.scored) continue;
      fetch_new_picks(picks);
      score_exactly(tile_, position * tile_.group, tile_.group, picks.places + picks.scored,
                    picks.count - picks.scored, picks.scores + picks.scored, picks.stride);
      keep_scores(position);
    }
  }

  // Pads the position's new scores with -inf, and counts their mass.
  void keep_scores(int position) {
    Picks& picks = tile_.picks[position];
    for (int g = 0; g < tile_.group; ++g) {
      store(picks.scores + g * picks.stride + picks.count, splat(-kInfinity));
    }
    in_fours(tile_.group, [&](auto n, int g) FOVEAL_LAMBDA {
      add_mass<n.value>(position * tile_.group + g, picks.scores + g * picks.stride + picks.scored,
                        picks.count - picks.scored, picks.stride);
    });
    picks.scored = picks.count;
  }

  // Adds scores[Rows][stride] to the tops and masses of the rows' picks.
  template <int Rows>
  FOVEAL_INLINE void add_mass(int row, const float* scores, int64_t count, int64_t stride) {
    F tops[Rows], masses[Rows] = {};
    for (int r = 0; r < Rows; ++r) tops[r] = splat(tile_.pick_tops[row + r]);
    for (int64_t i = 0; i < count; i += kLanes) {
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) tops[r] = max(load(scores + r * stride + i), tops[r]);
    }
    const F4 top = largest_each(tops), shift = top == -kInfinity ? F4{} : top;
    for (int64_t i = 0; i < count; i += kLanes) {
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) masses[r] += exp2(load(scores + r * stride + i) - shift[r]);
    }
    F rises = {};
    for (int r = 0; r < Rows; ++r) rises[r] = tile_.pick_tops[row + r] - shift[r];
    const F decay = exp2(rises);
    const F4 mass = sum_each(masses);
    for (int r = 0; r < Rows; ++r) {
      tile_.pick_tops[row + r] = top[r];
      tile_.pick_masses[row + r] = tile_.pick_masses[row + r] * decay[r] + mass[r];
    }
  }

  // log2 of the mass of the picks and any sink, plus the others' estimated mass. With `certain`, it
  // is a lower bound on the true normaliser's.
  F log_normalisers(int row, bool certain) const {
    const auto tops = [&](int64_t block) FOVEAL_LAMBDA {
      return load(summaries_.top + at(block, row)) - (certain ? radii(at(block, row)) : F{});
    };
    const int lanes = smaller(rows_ - row, kLanes);
    F sinks = splat(-kInfinity);
    for (int i = 0; tile_.rules.sinks && i < lanes; ++i) {
      sinks[i] = tile_.rules.sinks[(row + i) % tile_.group] * kLog2E;
    }
    F top = max(sinks, load(tile_.pick_tops + row));
    for (int64_t block = 0; block < blocks_; ++block) top = max(tops(block), top);
    F coded = {};
    for (int64_t block = 0; block < blocks_; ++block) {
      coded += rough_exp2(tops(block) - top) * load(summaries_.mass + at(block, row));
    }
    const F total = exp2(load(tile_.pick_tops + row) - top) * load(tile_.pick_masses + row) +
                    exp2(sinks - top) +
                    coded * (certain ? kWeightUnit / (kRoughExcess * kRoughExcess) : kWeightUnit);
    for (int i = 0; i < lanes; ++i) top[i] += __builtin_log2f(total[i]);
    return certain ? top - kSumMargin - load(tile_.score_errors + row) : top;
  }

  // Picks the coded keys whose upper bound reaches the threshold's share of any head's normaliser.
  void pick_reaching(bool certain) {
    const float log_threshold = __builtin_log2f(tile_.threshold);
    constexpr float kLowest = -0x1.fp127f;  // Below every estimate, but above a dropped block.
    float* cuts = tile_.cutoffs;
    for (int row = 0; row < rows_; row += kLanes) {
      store(cuts + row, max(log_normalisers(row, certain) + log_threshold, splat(kLowest)));
    }
    for (int64_t block = 0; block < blocks_; ++block) {
      uint64_t near = 0;
      for (int row = 0; row < rows_; row += kLanes) {
        const F upper = load(summaries_.top + at(block, row)) + radii(at(block, row));
        // Rows past a batch are those of a single position, so any bit will do for them.
        near |= uint64_t(lane_bits(upper >= load(cuts + row)) & lanes_from(row))
                << row % kCodedRows;
      }
      if (near) pick_from(block, near);
    }
    score_new_picks();
  }

  // For each position that has a row among the bits of `near`.
  void pick_from(int64_t block, uint64_t near) {
    const int group = tile_.group;
    const Reach reach(tile_, block, tile_.cutoffs);
    // Listed later, since a loop over bits that are not yet known would stall.
    struct {
      KeySet keys;
      int position;
    } found[kCodedRows];
    int count = 0;
    uint64_t changed = 0;
    while (near) {
      const int position = __builtin_ctzll(near) * group_inverse_ >> 16;
      const uint64_t rows = batch_bits(group) << position * group;
      near &= ~rows;
      const KeySet keys = reach.take(position * group, group);
      const bool any = keys.words[0] | keys.words[1];
      found[count] = {keys, position};
      count += any;
      changed |= rows & -uint64_t(any);
    }
    if (count == 0) return;
    // Summed afresh: subtracting the picks' mass could cancel to nothing or less.
    for (int first = 0; first < rows_; first += kCodedRows) {
      BlockWeights(tile_, first, block).summarise(SomeRows(changed & batch_bits(rows_ - first)));
    }
    for (int i = 0; i < count; ++i) add_picks(tile_.picks[found[i].position], found[i].keys, block);
  }

  // Fixes the rows' softmax maxima, and which blocks are light enough to be seen as their mean.
  void plan_values(int row) {
    F top = load(tile_.pick_tops + row);
    for (int64_t block = 0; block < blocks_; ++block) {
      top = max(load(summaries_.top + at(block, row)), top);
    }
    const F shift = choose(top == -kInfinity, F{}, top);
    float* weights = summaries_.weight + row;
    const int stride = summaries_.stride;
    F coded = {};
    for (int64_t block = 0; block < blocks_; ++block) {
      const F weight = exp2(load(summaries_.top + at(block, row)) - shift) *
                       (load(summaries_.mass + at(block, row)) * kWeightUnit);
      store(weights + block * stride, weight);
      coded += weight;
    }
    const F exact = exp2(load(tile_.pick_tops + row) - shift) * load(tile_.pick_masses + row);
    // Bisect, in octaves, for the highest cutoff under which the blocks fit the budget together.
    const F budget = kMeanBudget * tile_.threshold * (exact + coded);
    constexpr float kSteps[] = {256.f, 16.f, 4.f, 2.f, 1.414f, 1.189f};
    F cutoff = budget * 0x1p-16f, light = {};
    for (const float step : kSteps) {
      F below = {};
      for (int64_t block = 0; block < blocks_; ++block) {
        const F weight = load(weights + block * stride);
        below += weight <= cutoff * step ? weight : F{};
      }
      cutoff = choose(below <= budget, cutoff * step, cutoff);
      light = choose(below <= budget, below, light);
    }
    store(tile_.maxima + row, top);
    store(tile_.cutoffs + row, cutoff);
    // A query leans the same way in every block, so the heavy ones stand in for the light ones.
    store(tile_.gains + row, min(coded / (coded - light), splat(kMaxGain)));
  }

  const Tile& tile_;
  const Summaries summaries_;
  const int rows_;
  const int group_inverse_;  // Times 2^16, rounded up.
  const int64_t blocks_;     // Those that lie wholly before the positions.
};

inline void select(const Tile& tile, float max_value_step) { Selection(tile).run(max_value_step); }

}  // namespace foveal::FOVEAL_TARGET
