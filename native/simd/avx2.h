// The primitives of simd.h for AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace foveal::FOVEAL_TARGET {

constexpr int kRegisters = 16;

FOVEAL_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
FOVEAL_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
FOVEAL_INLINE I round_to_int(F a) { return I(_mm256_cvtps_epi32(a)); }
FOVEAL_INLINE unsigned lane_bits(I mask) { return _mm256_movemask_ps(F(mask)); }

FOVEAL_INLINE F load(const Float16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }

FOVEAL_INLINE F load(const BFloat16* p) {
  return F(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(p)), 16));
}

FOVEAL_INLINE I load_bytes(const uint8_t* p) {
  return I(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(p))));
}

FOVEAL_INLINE I look_up(const uint8_t (&table)[16], I codes) {
  return I(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(codes)));
}

FOVEAL_INLINE void store(Float16* p, F a) {
  write(p, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

FOVEAL_INLINE void store_int8(int8_t* p, const Run& run) {
  const __m256i words =
      _mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(run[0]), __m256i(run[1])), 0xD8);
  write(p, _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

template <class Join>
FOVEAL_INLINE F reduce_in_fours(F a, F b, F c, F d, Join join) {
  const F ab = join(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  const F cd = join(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
  return join(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE));
}

template <class Join>
FOVEAL_INLINE F4 reduce4(F a, F b, F c, F d, Join join) {
  const F all = reduce_in_fours(a, b, c, d, join);
  return join(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
}

template <class Join>
FOVEAL_INLINE F join_fours(const F (&v)[2], Join join) {
  return join(_mm256_permute2f128_ps(v[0], v[1], 0x20), _mm256_permute2f128_ps(v[0], v[1], 0x31));
}

FOVEAL_INLINE void transpose(F (&v)[kLanes]) {
  F pairs[kLanes], fours[kLanes];
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

FOVEAL_INLINE F sqrt(F a) { return _mm256_sqrt_ps(a); }
FOVEAL_INLINE F4 sqrt(F4 a) { return _mm_sqrt_ps(a); }

FOVEAL_INLINE float largest(F a) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return _mm_max_ss(m, _mm_movehdup_ps(m))[0];
}

FOVEAL_INLINE I load_byte_pairs(const uint8_t* p) {
  return I(_mm256_cvtepu8_epi16(read<__m128i>(p)));
}

FOVEAL_INLINE Words narrow(I a, I b) {
  const __m256i packed = _mm256_packus_epi32(__m256i(a & 0xFFFF), __m256i(b & 0xFFFF));
  return Words(_mm256_permute4x64_epi64(packed, 0xD8));
}

FOVEAL_INLINE I narrow(Words a, Words b) {
  return I(_mm256_permute4x64_epi64(_mm256_packus_epi16(__m256i(a), __m256i(b)), 0xD8));
}

FOVEAL_INLINE Words high_product(Words a, Words b) {
  return Words(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
}

FOVEAL_INLINE Words rounded_product(Words a, Words b) {
  return Words(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

FOVEAL_INLINE Words excess(Words a, Words b) {
  return Words(_mm256_subs_epu16(__m256i(a), __m256i(b)));
}

// Multiplies by 2^(15 - count), whose two bytes are looked up. An index past 127 gives zero.
FOVEAL_INLINE Words shift_down(Words a, Words counts) {
  const __m256i bits = _mm256_setr_epi64x(0, 0x0102040810204080, 0, 0x0102040810204080);
  const Words indices = (counts | counts << 8) + 0x7870;
  return high_product(a + a, Words(_mm256_shuffle_epi8(bits, __m256i(indices))));
}

FOVEAL_INLINE unsigned nonzero_bits(Words a) {
  const __m256i zeros = __m256i(a == 0);
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(zeros), _mm256_extracti128_si256(zeros, 1));
  return _mm_movemask_epi8(bytes) ^ 0xFFFF;
}

struct PairSums {
  __m256i pairs = _mm256_setzero_si256();

  FOVEAL_INLINE void start(I sums) { pairs = __m256i(sums); }

  FOVEAL_INLINE void add(I unsigned_bytes, I bytes) {
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(bytes)));
    // Keeps GCC from regrouping the additions, which would spill every product to the stack.
    asm volatile("" : "+x"(pairs));
  }

  FOVEAL_INLINE I total(I factors = I{} + 0x10001) const {
    return I(_mm256_madd_epi16(pairs, __m256i(factors)));
  }
};

}  // namespace foveal::FOVEAL_TARGET
