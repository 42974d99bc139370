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

// Sums may stay in 16 bits until the end, so the magnitudes of the int8 at depths 0 and 1 modulo 4
// may total no more than this, and likewise the others.
constexpr float kInt8Budget = 32767 / kLevels;

// The vectors of outputs that share each load of x.
constexpr int kProductVectors = kRegisters == 32 ? 4 : 2;

// The rows that share each load of unpacked codes.
constexpr int kProductRows = kLanes == 16 ? 6 : 4;
constexpr int kUnpackedRows = 2 * kProductRows;  // The fewest that unpacking pays for.

// Fetches a run of memory in order, a few lines at a time: a burst would stall the arithmetic.
struct Prefetcher {
  const uint8_t *next, *end;

  FOVEAL_INLINE Prefetcher(const void* start, int64_t bytes)
      : next(static_cast<const uint8_t*>(start)), end(next + bytes) {}

  FOVEAL_INLINE void fetch(int lines) {
    const uint8_t* line = next;
    next += smaller<int64_t>(64 * lines, end - line);
    for (; line < next; line += 64) __builtin_prefetch(line);
  }

  FOVEAL_INLINE void finish() { fetch(int(end - next) / 64 + 1); }
};

// Four depths of some outputs, a byte each, straight from their lines.
struct PackedCodes {
  const uint8_t* lines;
  int depth;
  Prefetcher* ahead;  // Few rows take these, so memory is the cost.

  FOVEAL_INLINE void before(int vectors) const { ahead->fetch(vectors / kRunVectors); }

  FOVEAL_INLINE I at(int64_t first, int quarter, int vector) const {
    const int64_t offset = vector / kRunVectors * 8 * depth + first * 8 + quarter / 2 * 64 +
                           vector % kRunVectors * sizeof(U);
    return I(read<U>(lines + offset) >> quarter % 2 * 4) & 0x0F0F0F0F;
  }
};

// The same, unpacked once for many rows.
template <int Vectors, int Depth>
struct UnpackedCodes {
  I quads[Depth / 16][4][Vectors];

  FOVEAL_INLINE explicit UnpackedCodes(const PackedCodes& codes) {
    FOVEAL_ROLLED
    for (int first = 0; first < Depth; first += 16) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4 * Vectors; ++i) {
        quads[first / 16][i % 4][i / 4] = codes.at(first, i % 4, i / 4);
      }
    }
  }

  FOVEAL_INLINE void before(int) const {}

  FOVEAL_INLINE I at(uint64_t first, int quarter, int vector) const {
    return quads[first / 16][quarter][vector];
  }
};

// Calls emit(row, sums) for Rows rows of x from `first` on.
template <int Rows, int Vectors, class Codes, class Emit>
FOVEAL_INLINE void multiply_codes(const Codes& codes, int depth, const int8_t* x, int first,
                                  const Emit& emit) {
  NibbleSums sums[Rows][Vectors];
  x += first * depth;
  FOVEAL_ROLLED
  for (int64_t at = 0; at < depth; at += 16) {
    codes.before(Vectors);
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

#ifdef FOVEAL_SIMD_AMX
// The same for all rows, on tiles. It reads whole tiles of x, and ignores the extra rows' sums.
template <int Depth, class Emit>
FOVEAL_INLINE void multiply_code_tiles(const UnpackedCodes<4, Depth>& codes, const int8_t* x,
                                       int rows, const Emit& emit) {
  static_assert(Depth % kTileBytes == 0 && kCodedRows % kTileRows == 0);
  I sums[kCodedRows][4];
  constexpr int kStride = sizeof sums[0];
  for (int first = 0; first < rows; first += kTileRows) {
    clear_tile<0>(), clear_tile<1>(), clear_tile<2>(), clear_tile<3>();
    for (int at = 0; at < Depth; at += kTileBytes) {
      const I* quads = codes.quads[at / 16][0];
      load_tile<4>(x + first * Depth + at, Depth);
      load_tile<5>(quads, kStride), dot_tiles<0, 4, 5>();
      load_tile<6>(quads + 1, kStride), dot_tiles<1, 4, 6>();
      load_tile<7>(quads + 2, kStride), dot_tiles<2, 4, 7>();
      load_tile<5>(quads + 3, kStride), dot_tiles<3, 4, 5>();
    }
    store_tile<0>(sums[first], kStride), store_tile<1>(sums[first] + 1, kStride);
    store_tile<2>(sums[first] + 2, kStride), store_tile<3>(sums[first] + 3, kStride);
  }
  for (int row = 0; row < rows; ++row) emit(row, sums[row]);
}
#endif

// Calls body, in which products may take up to `rows` rows.
template <class Body>
FOVEAL_INLINE void with_products([[maybe_unused]] int rows, Body body) {
#ifdef FOVEAL_SIMD_AMX
  if (rows >= kUnpackedRows) {
    const TileScope tiles;
    return body();
  }
#endif
  body();
}

// Multiplies Vectors vectors of outputs, from `output` on, by `rows` of x, [kCodedRows][depth], and
// calls emit(row, their sums). Depth is `depth`, or 0 where that is not known at compile time.
// Inlined, it would share the registers that its sums need.
template <int Vectors, int Depth, class Emit>
__attribute__((noinline)) void multiply_nibbles(const uint8_t* matrix, int output, int depth,
                                                const int8_t* x, int rows, Prefetcher& ahead,
                                                const Emit emit) {
  if (Depth) depth = Depth;
  const PackedCodes packed{matrix + output * depth / 2, depth, &ahead};
  int first = 0;
  if constexpr (Depth > 0) {
    if (rows >= kUnpackedRows) {
      const UnpackedCodes<Vectors, Depth> codes(packed);
#ifdef FOVEAL_SIMD_AMX
      return multiply_code_tiles(codes, x, rows, emit);
#else
      for (; first + kProductRows <= rows; first += kProductRows) {
        packed.before(Vectors);
        multiply_codes<kProductRows, Vectors>(codes, Depth, x, first, emit);
      }
#endif
    }
  }
  in_groups<4>(rows - first, [&](auto size, int row) FOVEAL_LAMBDA {
    multiply_codes<size.value, Vectors>(packed, depth, x, first + row, emit);
  });
}

}  // namespace foveal::FOVEAL_TARGET
