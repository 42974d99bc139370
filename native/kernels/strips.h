// What the products with a strip of weights share.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kStripVectors = kStrip / kLanes;
constexpr int kWeightsAhead = 4096;  // Bytes; the hardware's prefetcher stops at each page.

// Prefetches as much as a product reads in one of a group's `steps`, for Vectors vectors from
// `first` on, but in the order of memory.
template <int Vectors>
FOVEAL_INLINE void prefetch_share(const uint8_t* levels, int steps, int first, int step) {
  const int done = (first * steps + step * Vectors) * sizeof(I);
  if (step * Vectors * sizeof(I) % 64 == 0) {
    prefetch(levels + done + kWeightsAhead, Vectors * sizeof(I));
  }
}

// out[Rows][kStrip] = totals, times each output's scale
template <int Rows>
FOVEAL_INLINE void store_scaled(const F (&totals)[Rows][kStripVectors], const float* scales,
                                float* out) {
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      store(out + r * kStrip + v * kLanes, totals[r][v] * load(scales + v * kLanes));
    }
  }
}

// Calls body(Count<rows>, Count<is first>, first input) on groups of at most Most inputs. The
// fewest go first, while the weights arrive from memory.
template <int Most, class Body>
FOVEAL_INLINE void in_passes(int count, Body body) {
  int i = (count - 1) % Most + 1;
  with_count<Most>(i, [&](auto rows) { body(rows, Count<true>{}, 0); });
  for (; i < count; i += Most) body(Count<Most>{}, Count<false>{}, i);
}

// For a loop over slices. Otherwise GCC would broadcast the inputs once for all, onto the stack.
template <class Input, int Rows>
FOVEAL_INLINE void hide_from_hoisting(const Input* (&inputs)[Rows]) {
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) asm("" : "+r"(inputs[r]));
}

}  // namespace foveal::FOVEAL_TARGET
