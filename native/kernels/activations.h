// Functions of single numbers: gates and soft caps.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

// `apply_cap` errs by less than half this share of the cap.
constexpr float kCapError = 0x1p-18f;

inline void apply_gate(const Activation& activation, const float* gate, float* values, int count) {
  const auto [slope, cubic, limit, shift, is_sigmoid] = activation;
  for (int i = 0; i < count; i += kLanes) {
    const F x = min(splat(limit), load(gate + i));
    const F value = max(splat(-limit), min(splat(limit), load(values + i))) + shift;
    const F small = exp2(abs(x * (slope + cubic * x * x)) * -kLog2E);
    const F sigmoid = choose(x < 0.f, small, splat(1)) / (1.f + small);
    store(values + i, (is_sigmoid ? sigmoid : x * sigmoid) * value);
  }
}

// It also changes the rest of the last vector.
inline void apply_cap(float cap, float* values, int count) {
  const float rate = -2 * kLog2E / cap;
  for (int i = 0; i < count; i += kLanes) {
    const F x = load(values + i), small = exp2(abs(x) * rate);
    const F size = (1.f - small) / (1.f + small) * cap;
    store(values + i, choose(x < 0.f, -size, size));
  }
}

}  // namespace foveal::FOVEAL_TARGET
