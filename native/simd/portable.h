// The primitives of simd.h in plain vector extensions, for any CPU.
#pragma once

namespace foveal::FOVEAL_TARGET {

constexpr int kRegisters = 16;

FOVEAL_INLINE F fma(F a, F b, F c) { return a * b + c; }

FOVEAL_INLINE F max(F a, F b) {
  for (int i = 0; i < kLanes; ++i) a[i] = a[i] > b[i] ? a[i] : b[i];
  return a;
}

FOVEAL_INLINE F min(F a, F b) { return -max(-a, -b); }

FOVEAL_INLINE I round_to_int(F a) {
  const F shift = F{} + 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  return I(U(a + shift) - U(shift));
}

FOVEAL_INLINE unsigned lane_bits(I mask) {
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= (mask[i] & 1u) << i;
  return bits;
}

FOVEAL_INLINE F load(const BFloat16* p) {
  return F(__builtin_convertvector(read<Halves>(p), U) << 16);
}

FOVEAL_INLINE F load(const Float16* p) {
  const U bits = __builtin_convertvector(read<Halves>(p), U);
  const U magnitude = bits & 0x7FFF;
  const F rebiased = F(magnitude << 13) * 0x1p112f;  // Also normalises the subnormals.
  const U not_finite = U(I(0x7BFF - magnitude) >> 31) & 0x7F800000;
  return F(U(rebiased) | not_finite | (bits ^ magnitude) << 16);
}

FOVEAL_INLINE I load_bytes(const uint8_t* p) {
  I a;
  for (int i = 0; i < kLanes; ++i) a[i] = p[i];
  return a;
}

// Not inlined, since its many copies would be slow to compile.
__attribute__((noinline)) inline I look_up(const uint8_t (&table)[16], I codes) {
  uint8_t bytes[sizeof codes];
  write(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<I>(bytes);
}

FOVEAL_INLINE void store(Float16* p, F a) {
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t bits = U(a)[i], magnitude = bits & 0x7FFFFFFF;
    const float size = __builtin_fabsf(a[i]);
    uint32_t half;
    if (size < 0x1p-14f) {
      half = uint32_t(__builtin_rintf(size * 0x1p24f));
    } else if (size < 65520.f) {
      half = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    } else {
      half = size == size ? 0x7C00 : 0x7E00;
    }
    p[i].bits = uint16_t(half | (bits ^ magnitude) >> 16);
  }
}

FOVEAL_INLINE void store_int8(int8_t* p, const Run& run) {
  for (int i = 0; i < kLanes; ++i) p[i] = int8_t(run[0][i]), p[kLanes + i] = int8_t(run[1][i]);
}

template <class Join>
FOVEAL_INLINE F4 reduce4(F a, F b, F c, F d, Join join) {
  const auto lane = [&](int i) FOVEAL_LAMBDA { return F4{a[i], b[i], c[i], d[i]}; };
  return join(join(join(lane(0), lane(2)), join(lane(1), lane(3))),
              join(join(lane(4), lane(6)), join(lane(5), lane(7))));
}

template <class Join>
FOVEAL_INLINE F reduce_in_fours(F a, F b, F c, F d, Join join) {
  const auto lane = [&](int i) FOVEAL_LAMBDA {
    return F{a[i], b[i], c[i], d[i], a[i + 4], b[i + 4], c[i + 4], d[i + 4]};
  };
  return join(join(lane(0), lane(2)), join(lane(1), lane(3)));
}

template <class Join>
FOVEAL_INLINE F join_fours(const F (&v)[2], Join join) {
  const auto four = [&](int i) FOVEAL_LAMBDA {
    return F{v[0][i], v[0][i + 1], v[0][i + 2], v[0][i + 3],
             v[1][i], v[1][i + 1], v[1][i + 2], v[1][i + 3]};
  };
  return join(four(0), four(4));
}

FOVEAL_INLINE void transpose(F (&v)[kLanes]) {
  float rows[kLanes][kLanes];
  __builtin_memcpy(rows, v, sizeof rows);
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < kLanes; ++j) v[i][j] = rows[j][i];
  }
}

FOVEAL_INLINE F4 sqrt(F4 a) {
  for (int i = 0; i < 4; ++i) a[i] = __builtin_sqrtf(a[i]);
  return a;
}

FOVEAL_INLINE F sqrt(F a) {
  for (int i = 0; i < kLanes; ++i) a[i] = __builtin_sqrtf(a[i]);
  return a;
}

FOVEAL_INLINE float largest(F a) {
  float top = a[0];
  for (int i = 1; i < kLanes; ++i) top = top > a[i] ? top : a[i];
  return top;
}

FOVEAL_INLINE I load_byte_pairs(const uint8_t* p) {
  I pairs;
  for (int i = 0; i < kLanes; ++i) pairs[i] = p[2 * i] | p[2 * i + 1] << 16;
  return pairs;
}

FOVEAL_INLINE Words narrow(I a, I b) {
  const Halves halves[] = {__builtin_convertvector(a, Halves), __builtin_convertvector(b, Halves)};
  return read<Words>(halves);
}

FOVEAL_INLINE I narrow(Words a, Words b) {
  using Bytes = uint8_t __attribute__((vector_size(2 * kLanes)));
  const Bytes halves[] = {__builtin_convertvector(a, Bytes), __builtin_convertvector(b, Bytes)};
  return read<I>(halves);
}

FOVEAL_INLINE Words high_product(Words a, Words b) {
  for (int i = 0; i < 2 * kLanes; ++i) a[i] = uint16_t(uint32_t(a[i]) * b[i] >> 16);
  return a;
}

FOVEAL_INLINE Words rounded_product(Words a, Words b) {
  return (high_product(a + a, b + b) + 1) >> 1;
}

FOVEAL_INLINE Words excess(Words a, Words b) {
  const Words difference = a - b, borrow = ((~a & b) | (~(a ^ b) & difference)) >> 15;
  return difference & (borrow - 1);
}

FOVEAL_INLINE Words shift_down(Words a, Words counts) {
  for (int bit = 0; bit < 4; ++bit) a ^= (a ^ a >> (1 << bit)) & -(counts >> bit & 1);
  return a & ((counts >> 4) - 1);
}

FOVEAL_INLINE unsigned nonzero_bits(Words a) {
  unsigned bits = 0;
  for (int i = 0; i < 2 * kLanes; ++i) bits |= unsigned(a[i] != 0) << i;
  return bits;
}

struct PairSums {
  using SignedWords = int16_t __attribute__((vector_size(32)));
  Words pairs = {};

  FOVEAL_INLINE void start(I sums) { pairs = Words(sums); }

  FOVEAL_INLINE void add(I unsigned_bytes, I bytes) {
    const Words even = Words(SignedWords(Words(bytes) << 8) >> 8),
                odd = Words(SignedWords(bytes) >> 8);
    pairs += (Words(unsigned_bytes) & 0xFF) * even + (Words(unsigned_bytes) >> 8) * odd;
  }

  FOVEAL_INLINE I total(I factors = I{} + 0x10001) const {
    return (I(U(pairs) << 16) >> 16) * (factors & 0xFFFF) + (I(pairs) >> 16) * (factors >> 16);
  }
};

}  // namespace foveal::FOVEAL_TARGET
