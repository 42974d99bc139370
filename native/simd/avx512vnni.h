// AVX-512 with the dot product of VNNI.
#pragma once

#include "simd/avx512.h"

namespace foveal::FOVEAL_TARGET {

using Quad = I;

FOVEAL_INLINE Quad load_quad(const int8_t* p, int i) { return I{} + read<int32_t>(p + 4 * i); }

FOVEAL_INLINE I dot(I sums, I bytes, Quad quad) {
  // With the intrinsic, GCC copies and spills sums that would fit the registers.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bytes), "v"(quad));
  return sums;
}

// Replaces the masked bytes of `kept` by the other pair of the same lane of `from`, in one shuffle.
FOVEAL_INLINE I cross_pairs(I kept, uint64_t mask, I from) {
  const __m512i swap = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
  return I(_mm512_mask_shuffle_epi8(__m512i(kept), mask, __m512i(from), swap));
}

FOVEAL_INLINE I low_pairs(I a, I b) { return cross_pairs(a, 0xCCCCCCCCCCCCCCCC, b); }
FOVEAL_INLINE I high_pairs(I a, I b) { return cross_pairs(b, 0x3333333333333333, a); }

constexpr int kDotOperandLoss = 0;
FOVEAL_INLINE I dot_operand(I levels) { return levels; }

FOVEAL_INLINE I join_halves(I low, I high, I offsets, I factors) {
  return PairSums{_mm512_add_epi16(__m512i(low_pairs(low, high)), __m512i(offsets))}.total(factors);
}

}  // namespace foveal::FOVEAL_TARGET
