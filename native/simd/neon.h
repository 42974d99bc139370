// The primitives of simd.h for 64-bit Arm with the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace foveal::FOVEAL_TARGET {

constexpr int kRegisters = 32;

FOVEAL_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }

// Not fmax or fmaxnm, which treat NaN and the two zeros differently from the other targets.
FOVEAL_INLINE F max(F a, F b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
FOVEAL_INLINE F min(F a, F b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

FOVEAL_INLINE I round_to_int(F a) { return vcvtnq_s32_f32(a); }
FOVEAL_INLINE unsigned lane_bits(I mask) { return vaddvq_s32(mask & I{1, 2, 4, 8}); }

FOVEAL_INLINE F load(const Float16* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
FOVEAL_INLINE F load(const BFloat16* p) { return F(vshll_n_u16(read<uint16x4_t>(p), 16)); }

FOVEAL_INLINE I load_bytes(const uint8_t* p) {
  const uint16x8_t words = vmovl_u8(uint8x8_t(vdup_n_u32(read<uint32_t>(p))));
  return I(vmovl_u16(vget_low_u16(words)));
}

FOVEAL_INLINE I look_up(const uint8_t (&table)[16], I codes) {
  return I(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

FOVEAL_INLINE void store(Float16* p, F a) { write(p, vcvt_f16_f32(a)); }

FOVEAL_INLINE void store_int8(int8_t* p, const Run& run) {
  const int16x8_t first = vuzp1q_s16(int16x8_t(run[0]), int16x8_t(run[1])),
                  second = vuzp1q_s16(int16x8_t(run[2]), int16x8_t(run[3]));
  write(p, vuzp1q_s8(int8x16_t(first), int8x16_t(second)));
}

FOVEAL_INLINE F first_halves(F a, F b) { return F(vzip1q_f64(float64x2_t(a), float64x2_t(b))); }
FOVEAL_INLINE F second_halves(F a, F b) { return F(vzip2q_f64(float64x2_t(a), float64x2_t(b))); }

template <class Join>
FOVEAL_INLINE F4 reduce4(F a, F b, F c, F d, Join join) {
  const F ab = join(F(vzip1q_f32(a, b)), F(vzip2q_f32(a, b)));
  const F cd = join(F(vzip1q_f32(c, d)), F(vzip2q_f32(c, d)));
  return join(first_halves(ab, cd), second_halves(ab, cd));
}

template <class Join>
FOVEAL_INLINE F reduce_in_fours(F a, F b, F c, F d, Join join) {
  return reduce4(a, b, c, d, join);
}

template <class Join>
FOVEAL_INLINE F join_fours(const F (&v)[1], Join) {
  return v[0];
}

FOVEAL_INLINE void transpose(F (&v)[kLanes]) {
  const F even[] = {vtrn1q_f32(v[0], v[1]), vtrn1q_f32(v[2], v[3])};
  const F odd[] = {vtrn2q_f32(v[0], v[1]), vtrn2q_f32(v[2], v[3])};
  v[0] = first_halves(even[0], even[1]);
  v[1] = first_halves(odd[0], odd[1]);
  v[2] = second_halves(even[0], even[1]);
  v[3] = second_halves(odd[0], odd[1]);
}

FOVEAL_INLINE F4 sqrt(F4 a) { return vsqrtq_f32(a); }

FOVEAL_INLINE float largest(F a) {
  a = max(a, vextq_f32(a, a, 2));
  return max(a, vrev64q_f32(a))[0];
}

FOVEAL_INLINE I load_byte_pairs(const uint8_t* p) { return I(vmovl_u8(vld1_u8(p))); }

FOVEAL_INLINE Words narrow(I a, I b) { return vuzp1q_u16(Words(a), Words(b)); }
FOVEAL_INLINE I narrow(Words a, Words b) { return I(vuzp1q_u8(uint8x16_t(a), uint8x16_t(b))); }

FOVEAL_INLINE Words high_product(Words a, Words b) {
  return vuzp2q_u16(Words(vmull_u16(vget_low_u16(a), vget_low_u16(b))),
                    Words(vmull_high_u16(a, b)));
}

FOVEAL_INLINE Words rounded_product(Words a, Words b) {
  return Words(vqrdmulhq_s16(int16x8_t(a), int16x8_t(b)));
}

FOVEAL_INLINE Words excess(Words a, Words b) { return vqsubq_u16(a, b); }
FOVEAL_INLINE Words shift_down(Words a, Words counts) { return vshlq_u16(a, -int16x8_t(counts)); }

FOVEAL_INLINE unsigned nonzero_bits(Words a) {
  return vaddvq_u16(vtstq_u16(a, a) & Words{1, 2, 4, 8, 16, 32, 64, 128});
}

// sdot picks its four bytes from a register, so one load serves four quads.
struct Quad {
  int8x16_t bytes;
  int lane;
};

FOVEAL_INLINE Quad load_quad(const int8_t* p, int i) { return {vld1q_s8(p + i / 4 * 16), i % 4}; }

template <int Lane>
FOVEAL_INLINE I dot_lane(I sums, I bytes, int8x16_t quads) {
  // Given vdotq_laneq_s32, clang copies each lane to a register of its own, and then spills them.
  asm("sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(bytes), "w"(quads), "i"(Lane));
  return sums;
}

FOVEAL_INLINE I dot(I sums, I bytes, Quad quad) {
  // The lane must be a constant. Callers unroll their loops, which leaves one case.
  if (quad.lane == 0) return dot_lane<0>(sums, bytes, quad.bytes);
  if (quad.lane == 1) return dot_lane<1>(sums, bytes, quad.bytes);
  if (quad.lane == 2) return dot_lane<2>(sums, bytes, quad.bytes);
  return dot_lane<3>(sums, bytes, quad.bytes);
}

FOVEAL_INLINE I low_pairs(I a, I b) { return I(vtrn1q_s16(int16x8_t(a), int16x8_t(b))); }
FOVEAL_INLINE I high_pairs(I a, I b) { return I(vtrn2q_s16(int16x8_t(a), int16x8_t(b))); }

// sdot multiplies signed bytes, so the levels lose their 128 here and the sums need no offsets.
constexpr int kDotOperandLoss = 128;
FOVEAL_INLINE I dot_operand(I levels) { return I(U(levels) ^ 0x80808080); }

FOVEAL_INLINE I join_halves(I low, I high, I /*offsets*/, I factors) {
  return low * (factors & 0xFFFF) + high * (factors >> 16);
}

}  // namespace foveal::FOVEAL_TARGET
