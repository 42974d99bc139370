// NEON with the matrix product of bytes, as Neoverse V1 and N2, and Apple's M2, have it.
#pragma once

#include "simd/neon.h"

namespace foveal::FOVEAL_TARGET {

// Each operand is two rows of eight bytes. Lane 2 * i + j gains the product of rows i and j.
FOVEAL_INLINE I dot_matrix(I sums, I unsigned_rows, I signed_rows) {
  return vusmmlaq_s32(sums, uint8x16_t(unsigned_rows), int8x16_t(signed_rows));
}

FOVEAL_INLINE I load_eights(const int8_t* first, const int8_t* second) {
  return I(vcombine_s8(vld1_s8(first), vld1_s8(second)));
}

// The lanes of a and b take turns, through a and then through b.
FOVEAL_INLINE void interleave(I& a, I& b) {
  const int32x4x2_t mixed = vzipq_s32(a, b);
  a = mixed.val[0], b = mixed.val[1];
}

FOVEAL_INLINE void deinterleave(I& a, I& b) {
  const int32x4x2_t parted = vuzpq_s32(a, b);
  a = parted.val[0], b = parted.val[1];
}

}  // namespace foveal::FOVEAL_TARGET
