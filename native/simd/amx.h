// AVX-512 with the tiles of AMX. Each of the eight is set to 16 rows of 64 bytes.
//
// The instructions are written out, since GCC 12's intrinsics do not declare the memory that they
// read. The tests' target amx_emulated has loops in their place, so that it runs on other CPUs.
#pragma once

#include "simd/avx512vnni.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kTileRows = 16, kTileBytes = 64;

#ifndef FOVEAL_SIMD_AMX_EMULATED

// Tiles may be used only while one lives. Other libraries on this thread set theirs differently,
// and tiles left in use would slow each switch of threads.
struct TileScope {
  struct alignas(64) Config {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };

  TileScope() {
    static constexpr Config kConfig{};
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }

  ~TileScope() { asm volatile("tilerelease"); }
};

template <int Tile>
FOVEAL_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
FOVEAL_INLINE void load_tile(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
FOVEAL_INLINE void store_tile(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

// Sums[row][lane] += the sum over step and i of Signed[row][4 * step + i] * Unsigned[step][lane][i]
template <int Sums, int Signed, int Unsigned>
FOVEAL_INLINE void dot_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Signed), "i"(Unsigned));
}

#else

inline thread_local I emulated_tiles[8][kTileRows];
inline thread_local bool has_tiles;

struct TileScope {
  TileScope() { has_tiles = true; }
  ~TileScope() { has_tiles = false; }
};

template <int Tile>
auto& emulated_tile() {
  if (!has_tiles) __builtin_trap();  // As the CPU would.
  return emulated_tiles[Tile];
}

template <int Tile>
void clear_tile() {
  for (I& row : emulated_tile<Tile>()) row = I{};
}

template <int Tile>
void load_tile(const void* rows, int64_t stride) {
  for (int r = 0; r < kTileRows; ++r) {
    emulated_tile<Tile>()[r] = read<I>(static_cast<const char*>(rows) + r * stride);
  }
}

template <int Tile>
void store_tile(void* rows, int64_t stride) {
  for (int r = 0; r < kTileRows; ++r) {
    write(static_cast<char*>(rows) + r * stride, emulated_tile<Tile>()[r]);
  }
}

template <int Sums, int Signed, int Unsigned>
void dot_tiles() {
  static_assert(Sums != Signed && Sums != Unsigned && Signed != Unsigned);
  for (int r = 0; r < kTileRows; ++r) {
    I& sums = emulated_tile<Sums>()[r];
    for (int step = 0; step < kTileRows; ++step) {
      sums = dot(sums, emulated_tile<Unsigned>()[step], I{} + emulated_tile<Signed>()[r][step]);
    }
  }
}

#endif

// sums[rows][2] = inputs[rows][64] times weights[16][32][4], for one or two tiles of rows.
template <int InputTiles>
FOVEAL_INLINE void multiply_two_by(const int8_t* inputs, const uint8_t* weights, I* sums) {
  constexpr int kStride = 2 * kTileBytes;
  clear_tile<0>();
  clear_tile<1>();
  load_tile<4>(inputs, kTileBytes);
  load_tile<6>(weights, kStride);
  dot_tiles<0, 4, 6>();
  load_tile<7>(weights + kTileBytes, kStride);
  dot_tiles<1, 4, 7>();
  if constexpr (InputTiles == 2) {
    clear_tile<2>();
    clear_tile<3>();
    load_tile<5>(inputs + kTileRows * kTileBytes, kTileBytes);
    dot_tiles<2, 5, 6>();
    dot_tiles<3, 5, 7>();
  }
  store_tile<0>(sums, kStride);
  store_tile<1>(sums + 1, kStride);
  if constexpr (InputTiles == 2) {
    store_tile<2>(sums + 2 * kTileRows, kStride);
    store_tile<3>(sums + 2 * kTileRows + 1, kStride);
  }
}

}  // namespace foveal::FOVEAL_TARGET
