// RMS normalisation.
#pragma once

#include <cmath>

namespace foveal {

// A channel's gain is its weight, if there are any, plus the offset.
struct Norm {
  const float* weight;
  int size;  // A multiple of 8.
  float epsilon, gain_offset;
};

// `out` may be `x`.
inline void rms_norm(const Norm& norm, const float* x, float* out) {
  constexpr int kLanes = 8;
  const auto [weight, size, epsilon, offset] = norm;
  float squares[kLanes] = {};  // Separate sums, which the compiler may keep in vectors.
  for (int c = 0; c < size; c += kLanes) {
    for (int i = 0; i < kLanes; ++i) squares[i] += x[c + i] * x[c + i];
  }
  float total = 0;
  for (const float square : squares) total += square;
  const float scale = 1 / std::sqrt(total / size + epsilon);
  if (weight) {
    for (int c = 0; c < size; ++c) out[c] = (offset + weight[c]) * (x[c] * scale);
  } else {
    for (int c = 0; c < size; ++c) out[c] = offset * (x[c] * scale);
  }
}

}  // namespace foveal
