// Exact scores and weighted sums over a list of stored rows.
#pragma once

#include "kernels/activations.h"

namespace foveal::FOVEAL_TARGET {

// Lists the members of `keys` among the first `limit` of a block, and returns how many.
inline int list_tokens(KeySet keys, int64_t block, int64_t limit, uint32_t* tokens) {
  int count = 0;
  for (int word = 0; word < kBlock / 64; ++word) {
    for (uint64_t bits = keys.words[word]; bits; bits &= bits - 1) {
      const int key = word * 64 + __builtin_ctzll(bits);
      if (key >= limit) return count;
      tokens[count++] = uint32_t(block * kBlock + key);
    }
  }
  return count;
}

constexpr int kRowsAhead = 16;  // How far down a list the prefetches run.

template <class T, int Rows>
void score_group(const Index& index, int64_t head, const uint32_t* tokens, int64_t count,
                 const float* queries, float* scores, int64_t stride) {
  const int width = index.width;
  for (int64_t i = 0; i < count; i += 4) {
    const T* keys[4];
    FOVEAL_UNROLL
    for (int k = 0; k < 4; ++k) {
      keys[k] = key_row<T>(index, head, tokens[smaller(i + k, count - 1)]);
      if (i + k + kRowsAhead < count) {
        prefetch(key_row<T>(index, head, tokens[i + k + kRowsAhead]), width * sizeof(T));
      }
      // The value will be wanted next; bring it as far as the second-level cache.
      for (int c = 0; c < width; c += 64 / sizeof(T)) {
        __builtin_prefetch(keys[k] + kBlock * width + c, 0, 2);
      }
    }
    F sums[Rows][4] = {};
    for (int c = 0; c < width; c += kLanes) {
      FOVEAL_UNROLL
      for (int k = 0; k < 4; ++k) {
        const F key = load(keys[k] + c);
        FOVEAL_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][k] = fma(key, load(queries + r * width + c), sums[r][k]);
      }
    }
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      write(scores + r * stride + i, sum_each(sums[r]));
    }
  }
}

// Scores the listed keys for one position's group of heads, into scores[group][stride]. Each row
// is followed by -inf up to a whole vector, so it needs kLanes spare floats.
inline void score_exactly(const Tile& tile, int position, const uint32_t* tokens, int64_t count,
                          float* scores, int64_t stride) {
  const Index& index = *tile.index;
  const float* queries = tile.queries + position * tile.group * index.width;
  with_storage(index.storage, [&](auto type) {
    in_groups<3>(tile.group, [&](auto rows, int first) {
      score_group<decltype(type), rows.value>(index, tile.head, tokens, count,
                                              queries + first * index.width,
                                              scores + first * stride, stride);
    });
  });
  for (int g = 0; g < tile.group; ++g) {
    if (tile.rules.softcap) apply_cap(tile.rules.softcap, scores + g * stride, int(count));
    store(scores + g * stride + count, splat(-kInfinity));
  }
}

// Adds Vectors * kLanes channels, from `channel` on.
template <int Rows, int Vectors, class T>
FOVEAL_INLINE void add_channels(const T* const* values, int count, const float* weights,
                                int channel, int width, float* totals) {
  F sums[Rows][Vectors] = {};
  for (int i = 0; i < count; ++i) {
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const F value = load(values[i] + channel + v * kLanes);
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][v] = fma(value, splat(weights[r * kBlock + i]), sums[r][v]);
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

// Adds at most kBlock vectors to totals[rows][width], by weights[rows][kBlock].
template <class T>
void add_weighted(const T* const* vectors, int count, const float* weights, int rows, int width,
                  float* totals) {
  in_groups<3>(rows, [&](auto size, int first) {
    const float* w = weights + first * kBlock;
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

// The same for one position's group of heads and the listed tokens' values.
inline void add_exact_values(const Tile& tile, const uint32_t* tokens, int count,
                             const float* weights, float* totals) {
  const Index& index = *tile.index;
  with_storage(index.storage, [&](auto type) {
    const decltype(type)* values[kBlock];
    for (int i = 0; i < count; ++i)
      values[i] = value_row<decltype(type)>(index, tile.head, tokens[i]);
    add_weighted(values, count, weights, tile.group, index.width, totals);
  });
}

// The largest of scores that are padded with -inf to a whole vector.
FOVEAL_INLINE float top_of(const float* scores, int64_t count) {
  F top = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) top = max(load(scores + i), top);
  return largest(top);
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
