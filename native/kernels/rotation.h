// The rotation of rot8: fixed signs, then a Hadamard transform, of each kRotated channels. It
// spreads an outlier over its whole group, so that one scale can serve them all. Each lane takes
// the same steps whatever the width of a vector, so every instruction set gives the same bits.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kRotatedVectors = kRotated / kLanes;

// The transform alone would gather a constant vector into one channel.
struct RotationFactors {
  float values[kRotated] = {};

  constexpr RotationFactors() {
    for (int c = 0; c < kRotated; ++c) values[c] = kRotationSigns >> c & 1 ? -0.125f : 0.125f;
  }
};
constexpr RotationFactors kRotationFactors;

template <int Distance = 1>
FOVEAL_INLINE F transform_lanes(F a) {
  if constexpr (Distance == kLanes) {
    return a;
  } else {
    F signs;
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) signs[i] = i & Distance ? -1 : 1;
    return transform_lanes<2 * Distance>(fma(a, signs, swap_lanes<Distance>(a)));
  }
}

// Applied twice, it multiplies by kRotated.
FOVEAL_INLINE void transform(F (&x)[kRotatedVectors]) {
  FOVEAL_UNROLL
  for (F& v : x) v = transform_lanes(v);
  FOVEAL_UNROLL
  for (int distance = 1; distance < kRotatedVectors; distance *= 2) {
    FOVEAL_UNROLL
    for (int v = 0; v < kRotatedVectors; ++v) {
      if (v & distance) continue;
      const F a = x[v], b = x[v + distance];
      x[v] = a + b;
      x[v + distance] = a - b;
    }
  }
}

FOVEAL_INLINE void apply_factors(F (&x)[kRotatedVectors]) {
  FOVEAL_UNROLL
  for (int v = 0; v < kRotatedVectors; ++v) x[v] *= load(kRotationFactors.values + v * kLanes);
}

// Rotates the group at `start` of a row of `count` numbers.
template <class T>
FOVEAL_INLINE void load_rotated(const T* row, int start, int count, F (&x)[kRotatedVectors]) {
  load_padded(row, start, count, x);
  apply_factors(x);
  transform(x);
}

FOVEAL_INLINE void rotate_back(F (&x)[kRotatedVectors]) {
  transform(x);
  apply_factors(x);
}

}  // namespace foveal::FOVEAL_TARGET
