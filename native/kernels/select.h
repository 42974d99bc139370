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

class Selection {
 public:
  Selection(const Tile& tile, int position)
      : tile_(tile),
        summaries_(tile.summaries),
        picks_(tile.picks[position]),
        position_(position),
        first_row_(position * tile.group),
        blocks_(tile.first / kBlock) {}

  void run(float max_value_step) {
    picks_.count = 0;
    pick_uncoded(max_value_step);
    score_new_picks();
    // The estimated normaliser finds nearly all picks, whose exact mass then makes Z- tight.
    for (int g = 0; g < tile_.group; ++g) cuts()[g] = log_normaliser(g, false);
    pick_reaching();
    score_new_picks();
    const float key_peak = largest_picked_magnitude();
    for (int g = 0; g < tile_.group; ++g) {
      cuts()[g] = log_normaliser(g, true) - kSumMargin - score_error(g, key_peak);
    }
    pick_reaching();  // More picks only raise Z-, so this round is the last.
    score_new_picks();
    for (int g = 0; g < tile_.group; ++g) plan_values(g);
  }

 private:
  int64_t offset(int g) const { return (first_row_ + g) * summaries_.stride; }
  float* exact_scores(int g) const { return picks_.scores + g * picks_.stride; }
  float* cuts() const { return tile_.cutoffs + first_row_; }

  void add_picks(KeySet keys, int64_t block, int64_t limit = kBlock) {
    picks_.count += list_tokens(keys, block, limit, picks_.tokens + picks_.count);
  }

  void drop_block(int64_t block) {
    for (int g = 0; g < tile_.group; ++g) {
      const int64_t at = offset(g) + block;
      summaries_.top[at] = -kInfinity;
      summaries_.mass[at] = summaries_.slope[at] = summaries_.floor[at] = 0;
    }
  }

  // Takes the position's own block, and the blocks whose codes will not do.
  void pick_uncoded(float max_value_step) {
    for (int64_t block = 0; block < blocks_; ++block) {
      bool coded = is_full(tile_.visible[block]) &&
                   record_at(*tile_.index, tile_.head, block).header->value_step <= max_value_step;
      for (int g = 0; g < tile_.group; ++g) {
        coded = coded && is_bounded(radius_at(tile_, first_row_ + g, block));
      }
      if (coded) continue;
      add_picks(tile_.visible[block], block);
      drop_block(block);
    }
    add_picks(tile_.visible[blocks_], blocks_, tile_.first % kBlock + position_ + 1);
    for (int64_t block = blocks_; block % kLanes; ++block) drop_block(block);
  }

  void score_new_picks() {
    const int64_t count = picks_.count - scored_;
    uint32_t* places = picks_.places + scored_;
    if (tile_.index->pager) {
      fetch_rows(*tile_.index, tile_.head, picks_.tokens + scored_, count, places);
    }
    score_exactly(tile_, position_, places, count, picks_.scores + scored_, picks_.stride);
    scored_ = picks_.count;
  }

  FOVEAL_INLINE F radii(int64_t at) const {
    return fma(load(summaries_.slope + at), splat(255), load(summaries_.floor + at));
  }

  // log2 of the mass of the picks and any sink, plus the others' estimated mass or its lower bound.
  float log_normaliser(int g, bool lower_bound) const {
    const auto tops = [&](int64_t at) FOVEAL_LAMBDA {
      return load(summaries_.top + at) - (lower_bound ? radii(at) : F{});
    };
    const int64_t begin = offset(g), end = begin + blocks_;
    const float sink = tile_.rules.sinks ? tile_.rules.sinks[g] * kLog2E : -kInfinity;
    F peaks = splat(larger(sink, top_of(exact_scores(g), picks_.count)));
    for (int64_t at = begin; at < end; at += kLanes) peaks = max(tops(at), peaks);
    const float top = largest(peaks);
    F coded = {}, exact = {};
    for (int64_t at = begin; at < end; at += kLanes) {
      coded = fma(exp2(tops(at) - top), load(summaries_.mass + at), coded);
    }
    for (int64_t i = 0; i < picks_.count; i += kLanes)
      exact += exp2(load(exact_scores(g) + i) - top);
    if (tile_.rules.sinks) exact[0] += exp2(sink - top);
    return top + __builtin_log2f(sum(exact + coded * (lower_bound ? 1 / kRoughExcess : 1.f)));
  }

  // Picks the coded keys whose upper bound reaches threshold * 2^cuts() for any head.
  void pick_reaching() {
    const float log_threshold = __builtin_log2f(tile_.threshold);
    constexpr float kLowest = -0x1.fp127f;  // Below every estimate, but above the picked ones.
    for (int g = 0; g < tile_.group; ++g) cuts()[g] = larger(cuts()[g] + log_threshold, kLowest);
    for (int64_t base = 0; base < blocks_; base += kLanes) {
      I near = {};
      for (int g = 0; g < tile_.group; ++g) {
        const int64_t at = offset(g) + base;
        near |= load(summaries_.top + at) + radii(at) >= cuts()[g];
      }
      for (unsigned bits = lane_bits(near); bits; bits &= bits - 1) {
        pick_from(base + __builtin_ctz(bits));
      }
    }
  }

  void pick_from(int64_t block) {
    KeySet keys = {};
    for (int g = 0; g < tile_.group; ++g) {
      const int row = first_row_ + g;
      if (summaries_.top[offset(g) + block] + radius_at(tile_, row, block) < cuts()[g]) continue;
      const KeySet more = reaching(tile_, row, block, cuts()[g]);
      keys.words[0] |= more.words[0];
      keys.words[1] |= more.words[1];
    }
    const int64_t before = picks_.count;
    add_picks(keys, block);
    if (picks_.count == before) return;
    for (int g = 0; g < tile_.group; ++g) {
      float* estimates = estimates_at(tile_, first_row_ + g, block);
      for (int64_t i = before; i < picks_.count; ++i)
        estimates[picks_.tokens[i] % kBlock] = -kInfinity;
    }
    // Summed afresh: subtracting the picks' mass could cancel to nothing or less.
    in_groups<4>(tile_.group,
                 [&](auto rows, int g) { summarise<rows.value>(tile_, first_row_ + g, block); });
  }

  // Magnitudes order as their bits do, so this needs no conversion.
  float largest_picked_magnitude() const {
    const Index& index = *tile_.index;
    return with_storage(index.storage, [&](auto type) {
      using T = decltype(type);
      using Bits = typename MagnitudeBits<sizeof(T)>::Vector;
      constexpr int kCount = sizeof(Bits) / sizeof(T);
      Bits peak = {};
      for (int64_t i = 0; i < picks_.count; ++i) {
        const T* key = key_row<T>(index, tile_.head, picks_.places[i]);
        for (int c = 0; c < index.width; c += kCount) {
          const Bits bits = read<Bits>(key + c) & MagnitudeBits<sizeof(T)>::kMask;
          peak = bits > peak ? bits : peak;
        }
      }
      T lanes[kCount];
      write(lanes, peak);
      return largest(max(load(lanes), load(lanes + kCount - kLanes)));
    });
  }

  // How far float32 may have moved an exact score.
  float score_error(int g, float key_peak) const {
    const int width = tile_.index->width;
    return float_error(width) * tile_.query_norms[first_row_ + g] * key_peak *
               __builtin_sqrtf(float(width)) +
           kCapError * tile_.rules.softcap;
  }

  // Fixes the row's softmax maximum, and which blocks are light enough to be seen as their mean.
  void plan_values(int g) {
    const int64_t begin = offset(g), end = begin + blocks_;
    const float top =
        larger(top_of(exact_scores(g), picks_.count), top_of(summaries_.top + begin, blocks_));
    F exact = {}, coded = {};
    for (int64_t i = 0; i < picks_.count; i += kLanes)
      exact += rough_exp2(load(exact_scores(g) + i) - top);
    for (int64_t at = begin; at < end; at += kLanes) {
      const F share = exp2(load(summaries_.top + at) - origin(top));
      store(summaries_.share + at, share);
      coded = fma(share, load(summaries_.mass + at), coded);
    }
    // Bisect, in octaves, for the highest cutoff under which the blocks fit the budget together.
    const float budget = kMeanBudget * tile_.threshold * sum(exact + coded);
    constexpr float kSteps[] = {256.f, 16.f, 4.f, 2.f, 1.414f, 1.189f};
    float cutoff = budget * 0x1p-16f, light = 0;
    for (const float step : kSteps) {
      F below = {};
      for (int64_t at = begin; at < end; at += kLanes) {
        const F mass = load(summaries_.share + at) * load(summaries_.mass + at);
        below += choose(mass <= cutoff * step, mass, F{});
      }
      if (sum(below) <= budget) cutoff *= step, light = sum(below);
    }
    tile_.maxima[first_row_ + g] = top;
    cuts()[g] = cutoff;
    // A query leans the same way in every block, so the heavy ones stand in for the light ones.
    tile_.gains[first_row_ + g] = smaller(sum(coded) / (sum(coded) - light), kMaxGain);
  }

  const Tile& tile_;
  const Summaries summaries_;
  Picks& picks_;
  const int position_, first_row_;
  const int64_t blocks_;  // Those that lie wholly before the position.
  int64_t scored_ = 0;
};

inline void select(const Tile& tile, int position, float max_value_step) {
  Selection(tile, position).run(max_value_step);
}

}  // namespace foveal::FOVEAL_TARGET
