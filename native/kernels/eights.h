// Encoders keep eight running sums whatever the width of a vector, and join them in one order, so
// that every instruction set rounds alike and writes the same bytes.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

static_assert(kLanes == 4 || kLanes == 8);

// Eight lanes. Consecutive vectors fill them in turn, and a whole number of times.
struct Eight {
  F parts[8 / kLanes] = {};

  template <class Join>
  FOVEAL_INLINE void join(F x, Join with) {
    const F joined = with(x, parts[0]);
    parts[0] = parts[8 / kLanes - 1];  // Rotating them needs no index, so they stay in registers.
    parts[8 / kLanes - 1] = joined;
  }

  FOVEAL_INLINE void operator+=(F x) { join(x, kAdd); }

  // Lanes 4 * i to 4 * i + 3.
  FOVEAL_INLINE F4 four(int i) const {
    const F part = parts[4 * i / kLanes];
    const int at = 4 * i % kLanes;
    return F4{part[at], part[at + 1], part[at + 2], part[at + 3]};
  }
};

// reduce4 joins the lanes of each four first, on every target.
FOVEAL_INLINE float sum(const Eight& a) {
  return kLanes == 8 ? sum(a.parts[0]) : sum(a.parts[0]) + sum(a.parts[8 / kLanes - 1]);
}

}  // namespace foveal::FOVEAL_TARGET
