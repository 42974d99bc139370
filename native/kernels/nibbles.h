// A matrix of 4-bit codes, and its product with int8 vectors. Keys and values both use it: keys
// sum over channels, and values over tokens.
//
// A 64-byte line holds 16 outputs at 8 depths: each 4-byte lane is one output, with depths 0-3 in
// the low nibbles and 4-7 in the high ones. So a multiply needs no sum across lanes. The order is
// [outputs / 16][depth / 8] lines.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

constexpr float kMidCode = kLevels / 2.f;

// The matrix must start as zeros.
inline void set_nibble(uint8_t* matrix, int depth, int output, int at, int code) {
  matrix[nibble_byte(depth, output, at)] |= code << (at & 4);
}

// Sums may stay in 16 bits until the end, so the magnitudes of the int8 at depths 0 and 1 modulo 4
// may total no more than this, and likewise the others.
constexpr float kInt8Budget = 32767 / kLevels;

// Takes Strips runs of 16 outputs at once.
template <int Rows, int Strips, class Emit>
FOVEAL_INLINE void multiply_strips(const uint8_t* matrix, const uint8_t* next, int output,
                                   int depth, const int8_t* x, Emit emit) {
  constexpr int kVectors = Strips * kRunVectors;
  NibbleSums sums[Rows][kVectors];
  for (int64_t at = 0; at < depth; at += 16) {
    FOVEAL_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      Quad bytes[Rows];
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t offset = (output + v / kRunVectors * 16) * depth / 2 + at * 8 +
                               quarter / 2 * 64 + v % kRunVectors * sizeof(U);
        if (quarter % 2 == 0 && v % kRunVectors == 0) __builtin_prefetch(next + offset);
        const I nibbles = I(read<U>(matrix + offset) >> quarter % 2 * 4) & 0x0F0F0F0F;
        FOVEAL_UNROLL
        for (int r = 0; r < Rows; ++r) {
          if (v == 0) bytes[r] = load_quad(x + r * depth + at, quarter);
          sums[r][v].add(nibbles, bytes[r]);
        }
      }
    }
  }
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (int v = 0; v < kVectors; ++v) emit(r, output + v * kLanes, to_float(sums[r][v].total()));
  }
}

// Multiplies by x, [Rows][depth], and calls emit(row, output, sums of the next kLanes outputs).
// Meanwhile it prefetches `next`, the matrix that will follow.
template <int Rows, class Emit>
FOVEAL_INLINE void multiply_nibbles(const uint8_t* matrix, const uint8_t* next, int outputs,
                                    int depth, const int8_t* x, Emit emit) {
  // With registers to spare, more outputs share each load of x.
  constexpr int kStrips = (Rows * 4 <= kRegisters / 2 ? 4 : 2) / kRunVectors;
  int output = 0;
  for (; output + 16 * kStrips <= outputs; output += 16 * kStrips) {
    multiply_strips<Rows, kStrips>(matrix, next, output, depth, x, emit);
  }
  if constexpr (kStrips > 1) {
    for (; output < outputs; output += 16) {
      multiply_strips<Rows, 1>(matrix, next, output, depth, x, emit);
    }
  }
}

}  // namespace foveal::FOVEAL_TARGET
