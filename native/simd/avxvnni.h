// AVX2 with the dot product of AVX-VNNI.
#pragma once

#include "simd/avx2.h"

namespace foveal::FOVEAL_TARGET {

using Quad = I;

FOVEAL_INLINE Quad load_quad(const int8_t* p, int i) { return I{} + read<int32_t>(p + 4 * i); }

FOVEAL_INLINE I dot(I sums, I bytes, Quad quad) {
  // With the intrinsic, GCC copies and spills the sums. `volatile` keeps the order of the source,
  // which needs few registers.
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(bytes), "x"(quad));
  return sums;
}

FOVEAL_INLINE I low_pairs(I a, I b) {
  return I(_mm256_blend_epi16(__m256i(a), __m256i(U(b) << 16), 0xAA));
}

FOVEAL_INLINE I high_pairs(I a, I b) {
  return I(_mm256_blend_epi16(__m256i(U(a) >> 16), __m256i(b), 0xAA));
}

constexpr int kDotOperandLoss = 0;
FOVEAL_INLINE I dot_operand(I levels) { return levels; }

FOVEAL_INLINE I join_halves(I low, I high, I offsets, I factors) {
  return PairSums{_mm256_add_epi16(__m256i(low_pairs(low, high)), __m256i(offsets))}.total(factors);
}

}  // namespace foveal::FOVEAL_TARGET
