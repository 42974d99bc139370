// Exact scores and weighted sums over a list of stored rows.
#pragma once

#include "kernels/activations.h"
#include "kernels/reductions.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kListStep =
    4;  // Most lists of picks end within one step, so no branch is a surprise.

// Lists the members of `keys` among the first `limit` of a block, and returns how many. It may
// write kListStep more.
FOVEAL_INLINE int list_tokens(KeySet keys, int64_t block, int64_t limit, uint32_t* tokens) {
  int count = 0;
  for (int word = 0; word < kBlock / 64; ++word) {
    const int64_t allowed = limit - word * 64;
    if (allowed <= 0) break;
    uint64_t bits = keys.words[word] & ~uint64_t(0) >> (64 - smaller<int64_t>(allowed, 64));
    uint32_t* next = tokens + count;
    count += __builtin_popcountll(bits);
    do {
      FOVEAL_UNROLL
      for (int i = 0; i < kListStep; ++i, bits &= bits - 1) {
        *next++ = uint32_t(block * kBlock + word * 64 + __builtin_ctzll(bits | uint64_t(1) << 63));
      }
    } while (bits);
  }
  return count;
}

// Calls body(Count<width>) for the common widths, and body(Count<0>) for the others.
template <class Body>
FOVEAL_INLINE void with_width([[maybe_unused]] int width, Body body) {
#ifndef FOVEAL_SIMD_PORTABLE  // Which is slow to compile, and seldom run.
  if (width == 64) return body(Count<64>{});
  if (width == 128) return body(Count<128>{});
#endif
  body(Count<0>{});
}

constexpr int kExactRows = kRegisters == 32 ? 4 : 3;  // That share each load of a stored row.

// Scores at most kBlock keys, whose list is padded to whole fours.
template <int Width, int Rows, class T>
void score_group(const T* const* keys, int count, const float* queries, int width, float* scores,
                 int64_t stride) {
  if (Width) width = Width;
  Reductions<Sum, kBlock> totals[Rows];
  for (int i = 0; i < count; i += 4) {
    F sums[Rows][4] = {};
    for (int c = 0; c < width; c += kLanes) {
      FOVEAL_UNROLL
      for (int k = 0; k < 4; ++k) {
        const F key = load(keys[i + k] + c);
        FOVEAL_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][k] = fma(key, load(queries + r * width + c), sums[r][k]);
      }
    }
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) totals[r].put(i, sums[r]);
  }
  for (int i = 0; i < count; i += kLanes) {
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) store(scores + r * stride + i, totals[r].get(i, count));
  }
}

// Scores the listed keys for some of a tile's rows, into scores[rows][stride]. It writes whole
// vectors.
inline void score_exactly(const Tile& tile, int first_row, int rows, const uint32_t* tokens,
                          int64_t count, float* scores, int64_t stride) {
  const Index& index = *tile.index;
  const int width = index.width;
  with_storage(index.storage, [&](auto type) {
    with_width(width, [&](auto known) {
      constexpr int kWidth = known.value;
      const int64_t bytes = (kWidth ? kWidth : width) * sizeof type;
      for (int64_t start = 0; start < count; start += kBlock) {
        const int size = int(smaller<int64_t>(count - start, kBlock));
        const decltype(type)* keys[kBlock + 3];
        for (int i = 0; i < size; ++i) {
          keys[i] = key_row<decltype(type)>(index, tile.head, tokens[start + i]);
          prefetch(keys[i], bytes);
        }
        for (int i = size; i < size + 3; ++i) keys[i] = keys[size - 1];
        // The values will be wanted next.
        for (int i = 0; i < size; ++i) prefetch(keys[i] + kBlock * width, bytes);
        in_groups<kExactRows>(rows, [&](auto n, int row) {
          score_group<kWidth, n.value>(keys, size, tile.queries + (first_row + row) * width, width,
                                       scores + row * stride + start, stride);
        });
      }
    });
  });
  for (int row = 0; tile.rules.softcap && row < rows; ++row) {
    apply_cap(tile.rules.softcap, scores + row * stride, int(count));
  }
}

// The weight of a vector for a row is at data[row * across + vector * along].
struct Weights {
  const float* data;
  int64_t across, along;
};

// Adds Vectors * kLanes channels, from `channel` on.
template <int Rows, int Vectors, class T>
FOVEAL_INLINE void add_channels(const T* const* values, int count, Weights weights, int channel,
                                int width, float* totals) {
  F sums[Rows][Vectors] = {};
  for (int i = 0; i < count; ++i) {
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const F value = load(values[i] + channel + v * kLanes);
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][v] =
            fma(value, splat(weights.data[r * weights.across + i * weights.along]), sums[r][v]);
    }
  }
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* total = totals + r * width + channel + v * kLanes;
      store(total, load(total) + sums[r][v]);
    }
  }
}

// Adds weighted vectors to totals[rows][width].
template <class T>
void add_weighted(const T* const* vectors, int count, Weights weights, int rows, int width,
                  float* totals) {
  in_groups<kExactRows>(rows, [&](auto size, int first) {
    const Weights w{weights.data + first * weights.across, weights.across, weights.along};
    float* out = totals + first * width;
    int c = 0;
    for (; c + 4 * kLanes <= width; c += 4 * kLanes) {
      add_channels<size.value, 4>(vectors, count, w, c, width, out);
    }
    for (; c < width; c += kWidthUnit) {
      add_channels<size.value, kRunVectors>(vectors, count, w, c, width, out);
    }
  });
}

// The same for one position's group of heads and at most kBlock tokens' values, with
// weights[group][kBlock].
inline void add_exact_values(const Tile& tile, const uint32_t* tokens, int count,
                             const float* weights, float* totals) {
  const Index& index = *tile.index;
  with_storage(index.storage, [&](auto type) {
    const decltype(type)* values[kBlock];
    for (int i = 0; i < count; ++i)
      values[i] = value_row<decltype(type)>(index, tile.head, tokens[i]);
    add_weighted(values, count, {weights, kBlock, 1}, tile.group, index.width, totals);
  });
}

// The largest of scores that are padded with -inf to a whole vector.
FOVEAL_INLINE float top_of(const float* scores, int64_t count) {
  F top = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) top = max(load(scores + i), top);
  return largest(top);
}

// Raises `peak` to the highest of the watched keys among these, whose scores are padded as above.
inline void raise_peak(const Tile& tile, const uint32_t* tokens, const float* scores, int count,
                       Peak& peak) {
  const int begin = int(tile.watched.begin), end = int(tile.watched.end);
  const auto watched = [&](int i) FOVEAL_LAMBDA {
    const I at = read<I>(tokens + i);
    return choose((at >= begin) & (at < end), load(scores + i), splat(-kInfinity));
  };
  F tops = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) tops = max(watched(i), tops);
  const float top = largest(tops);
  for (int i = 0; top > peak.score && i < count; i += kLanes) {
    if (const unsigned bits = lane_bits(watched(i) == top)) {
      peak = {top, tokens[i + __builtin_ctz(bits)]};
    }
  }
}

// What to subtract from scores whose maximum is `top`: -inf - -inf would be NaN.
FOVEAL_INLINE float origin(float top) { return top == -kInfinity ? 0.f : top; }

// Writes 2^(score - top) for scores padded as above, and returns each lane's sum.
FOVEAL_INLINE F exponentiate(const float* scores, int count, float top, float* weights) {
  F total = {};
  for (int i = 0; i < count; i += kLanes) {
    const F weight = exp2(load(scores + i) - origin(top));
    store(weights + i, weight);
    total += weight;
  }
  return total;
}

inline void clear(const Partial& out, int rows, int width) {
  for (int row = 0; row < rows; ++row) out.max[row] = -kInfinity, out.sum[row] = 0;
  __builtin_memset(out.total, 0, sizeof(float) * rows * width);
}

}  // namespace foveal::FOVEAL_TARGET
