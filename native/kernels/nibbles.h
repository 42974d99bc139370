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

// The vectors of outputs that share each load of x.
constexpr int kProductVectors = kRegisters == 32 ? 4 : 2;

// The rows that share each load of unpacked codes.
constexpr int kProductRows = kLanes == 16 ? 6 : 4;

// Four depths of some outputs, a byte each, straight from the lines that start at `lines`.
template <bool Prefetches>
struct PackedCodes {
  const uint8_t *lines, *next;
  int depth;

  FOVEAL_INLINE I at(int64_t first, int quarter, int vector) const {
    const int64_t offset = vector / kRunVectors * 8 * depth + first * 8 + quarter / 2 * 64 +
                           vector % kRunVectors * sizeof(U);
    if (Prefetches && quarter % 2 == 0 && vector % kRunVectors == 0) {
      __builtin_prefetch(next + offset);
    }
    return I(read<U>(lines + offset) >> quarter % 2 * 4) & 0x0F0F0F0F;
  }
};

// The same, unpacked once for many rows.
template <int Vectors, int Depth>
struct UnpackedCodes {
  I quads[Depth / 16][4][Vectors];

  FOVEAL_INLINE explicit UnpackedCodes(const uint8_t* lines) {
    const PackedCodes<false> codes{lines, nullptr, Depth};
    _Pragma("GCC unroll 1") for (int first = 0; first < Depth; first += 16) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4 * Vectors; ++i) {
        quads[first / 16][i % 4][i / 4] = codes.at(first, i % 4, i / 4);
      }
    }
  }

  FOVEAL_INLINE I at(uint64_t first, int quarter, int vector) const {
    return quads[first / 16][quarter][vector];
  }
};

// Calls emit(row, sums) for Rows rows of x from `first` on.
template <int Rows, int Vectors, class Codes, class Emit>
FOVEAL_INLINE void multiply_rows(const Codes& codes, int depth, const int8_t* x, int first,
                                 const Emit& emit) {
  NibbleSums sums[Rows][Vectors];
  x += first * depth;
  _Pragma("GCC unroll 1") for (int64_t at = 0; at < depth; at += 16) {
    FOVEAL_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      I nibbles[Vectors];
      FOVEAL_UNROLL
      for (int v = 0; v < Vectors; ++v) nibbles[v] = codes.at(at, quarter, v);
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Quad bytes = load_quad(x + r * depth + at, quarter);
        FOVEAL_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v].add(nibbles[v], bytes);
      }
    }
  }
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    I totals[Vectors];
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) totals[v] = sums[r][v].total();
    emit(first + r, totals);
  }
}

// Multiplies Vectors vectors of outputs, from `output` on, by x, [rows][depth], and calls
// emit(row, their sums). Meanwhile it prefetches the same part of `next`, the matrix that will
// follow. Depth is `depth`, or 0 where that is not known at compile time.
template <int Vectors, int Depth, class Emit>
__attribute__((noinline)) void multiply_nibbles(const uint8_t* matrix, const uint8_t* next,
                                                int output, int depth, const int8_t* x, int rows,
                                                const Emit emit) {
  if (Depth) depth = Depth;
  matrix += output * depth / 2, next += output * depth / 2;
  int first = 0;
  if constexpr (Depth > 0) {
    if (rows >= 2 * kProductRows) {
      const UnpackedCodes<Vectors, Depth> codes(matrix);
      constexpr int kLines = Vectors * kLanes * Depth / 2 / 64;
      const int lines = (kLines - 1) / (rows / kProductRows) + 1;  // A burst would stall.
      for (int line = 0; first + kProductRows <= rows; first += kProductRows, line += lines) {
        prefetch(next + line * 64, smaller(lines, kLines - line) * 64);
        multiply_rows<kProductRows, Vectors>(codes, Depth, x, first, emit);
      }
    }
  }
  in_groups<4>(rows - first, [&](auto size, int row) FOVEAL_LAMBDA {
    multiply_rows<size.value, Vectors>(PackedCodes<true>{matrix, next, depth}, depth, x,
                                       first + row, emit);
  });
}

}  // namespace foveal::FOVEAL_TARGET
