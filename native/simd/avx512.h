// The primitives of simd.h for AVX-512 with BW, DQ and VL, as every CPU since Skylake-SP has it.
#pragma once

// GCC 12 takes the deliberately undefined operands of its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace foveal::FOVEAL_TARGET {

constexpr int kRegisters = 32;

FOVEAL_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
FOVEAL_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
FOVEAL_INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
FOVEAL_INLINE I round_to_int(F a) { return I(_mm512_cvtps_epi32(a)); }
FOVEAL_INLINE unsigned lane_bits(I mask) { return _mm512_movepi32_mask(__m512i(mask)); }

FOVEAL_INLINE F load(const Float16* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }

FOVEAL_INLINE F load(const BFloat16* p) {
  return F(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(p)), 16));
}

FOVEAL_INLINE I load_bytes(const uint8_t* p) { return I(_mm512_cvtepu8_epi32(read<__m128i>(p))); }

FOVEAL_INLINE I look_up(const uint8_t (&table)[16], I codes) {
  return I(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(codes)));
}

FOVEAL_INLINE void store_int8(int8_t* p, const Run& run) {
  write(p, _mm512_cvtepi32_epi8(__m512i(run[0])));
}

template <class Join>
FOVEAL_INLINE F4 join_quarters(F a, Join join) {
  const __m256 half = join(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1));
  return join(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
}

template <class Join>
FOVEAL_INLINE F reduce_in_fours(F a, F b, F c, F d, Join join) {
  const F ab = join(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
  const F cd = join(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
  return join(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xEE));
}

template <class Join>
FOVEAL_INLINE F4 reduce4(F a, F b, F c, F d, Join join) {
  return join_quarters(reduce_in_fours(a, b, c, d, join), join);
}

template <class Join>
FOVEAL_INLINE F join_fours(const F (&v)[4], Join join) {
  const F x = join(_mm512_shuffle_f32x4(v[0], v[1], 0x44), _mm512_shuffle_f32x4(v[0], v[1], 0xEE));
  const F y = join(_mm512_shuffle_f32x4(v[2], v[3], 0x44), _mm512_shuffle_f32x4(v[2], v[3], 0xEE));
  return join(_mm512_shuffle_f32x4(x, y, 0x88), _mm512_shuffle_f32x4(x, y, 0xDD));
}

FOVEAL_INLINE void transpose(F (&v)[kLanes]) {
  constexpr I kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  FOVEAL_UNROLL
  for (int round = 0; round < 4; ++round) {  // Each interleaves the first half with the second.
    F mixed[kLanes];
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      mixed[i] = _mm512_permutex2var_ps(v[i / 2], __m512i(kLow + i % 2 * 8), v[i / 2 + 8]);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = mixed[i];
  }
}

FOVEAL_INLINE F sqrt(F a) { return _mm512_sqrt_ps(a); }
FOVEAL_INLINE F4 sqrt(F4 a) { return _mm_sqrt_ps(a); }

FOVEAL_INLINE float largest(F a) { return _mm512_reduce_max_ps(a); }

FOVEAL_INLINE I load_byte_pairs(const uint8_t* p) {
  return I(_mm512_cvtepu8_epi16(read<__m256i>(p)));
}

FOVEAL_INLINE Words narrow(I a, I b) {
  constexpr Words kEven = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                           32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
  return Words(_mm512_permutex2var_epi16(__m512i(a), __m512i(kEven), __m512i(b)));
}

FOVEAL_INLINE I narrow(Words a, Words b) {
  return I(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                    _mm512_packus_epi16(__m512i(a), __m512i(b))));
}

FOVEAL_INLINE Words high_product(Words a, Words b) {
  return Words(_mm512_mulhi_epu16(__m512i(a), __m512i(b)));
}

FOVEAL_INLINE Words rounded_product(Words a, Words b) {
  return Words(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

FOVEAL_INLINE Words excess(Words a, Words b) {
  return Words(_mm512_subs_epu16(__m512i(a), __m512i(b)));
}

FOVEAL_INLINE Words shift_down(Words a, Words counts) {
  return Words(_mm512_srlv_epi16(__m512i(a), __m512i(counts)));
}

FOVEAL_INLINE unsigned nonzero_bits(Words a) {
  return _mm512_test_epi16_mask(__m512i(a), __m512i(a));
}

struct PairSums {
  __m512i pairs = _mm512_setzero_si512();

  FOVEAL_INLINE void start(I sums) { pairs = __m512i(sums); }

  FOVEAL_INLINE void add(I unsigned_bytes, I bytes) {
    pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(bytes)));
    asm volatile("" : "+v"(pairs));  // As in avx2.h.
  }

  FOVEAL_INLINE I total(I factors = I{} + 0x10001) const {
    return I(_mm512_madd_epi16(pairs, __m512i(factors)));
  }
};

}  // namespace foveal::FOVEAL_TARGET
