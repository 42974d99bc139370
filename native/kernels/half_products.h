// A strip times a list of InputGroups, in halves whose sums fit 16 bits: int8 on every target, and
// rot8 on those without a dot product.
#pragma once

#include "kernels/strips.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kSteps = HalfSums::kSteps;
// Whose sums fit in registers. With two steps at once, they also share the cost of arranging them.
constexpr int kMostInputs = kSteps == 2 ? 4 : kLanes == 16 ? 6 : 2;

// A strip as groups of kGroup channels. `factors` has each half's scale in 16 bits of a lane.
struct Int8Halves {
  const WeightGroup* weights;
  int groups;

  FOVEAL_INLINE auto levels(int group) const { return weights[group].levels; }
  FOVEAL_INLINE const uint8_t* scales(int group) const { return weights[group].scales[0]; }
  FOVEAL_INLINE I factors(int group, int output) const {
    return load_byte_pairs(scales(group) + 2 * output);
  }
  const float* last_scales() const { return reinterpret_cast<const float*>(weights + groups); }
};

struct RotatedHalves {
  RotatedStrip strip;
  int groups = 2 * strip.groups;

  FOVEAL_INLINE auto levels(unsigned group) const {
    return levels_of(strip, group / 2) + group % 2 * kGroup / 4;
  }
  FOVEAL_INLINE const uint8_t* scales(unsigned group) const { return scales_of(strip, group / 2); }
  FOVEAL_INLINE I factors(int group, int output) const {
    const I scale = load_bytes(scales(group) + output);
    return scale | scale << 16;
  }
  const float* last_scales() const { return output_scales(strip); }
};

// How many of a strip's vectors to take at once, so that their sums fill at most half the
// registers.
constexpr int slice_vectors(int rows) {
  int vectors = smaller(kStripVectors, 4);
  while (rows * vectors * kSteps > kRegisters / 2) vectors /= 2;
  return vectors;
}

// Adds one group's products to the totals of Vectors vectors, from `first` on.
template <int Rows, int Vectors, bool Streaming, class Strip>
FOVEAL_INLINE void add_slice(const Strip& strip, int group, const InputGroup* const (&x)[Rows],
                             int first, F (&totals)[Rows][kStripVectors]) {
  const auto stored = strip.levels(group);
  HalfSums sums[Rows][Vectors];
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v].start(*x[r]);
  }
  if (Streaming && first == 0) prefetch(strip.scales(group) + kWeightsAhead, 1);
  FOVEAL_UNROLL
  for (int step = 0; step < kGroup / 4; step += kSteps) {
    FOVEAL_UNROLL
    for (int i = 0; Streaming && i < kSteps; ++i) {
      prefetch_share<Vectors>(stored[0][0], kGroup / 4, first, step + i);
    }
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      I levels[kSteps];
      FOVEAL_UNROLL
      for (int i = 0; i < kSteps; ++i) levels[i] = read<I>(stored[step + i][(first + v) * kLanes]);
      HalfSums::arrange(levels);
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v].add(levels, *x[r], step);
    }
  }
  FOVEAL_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const I scales = strip.factors(group, (first + v) * kLanes);
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      F& total = totals[r][first + v];
      total = fma(to_float(sums[r][v].total(*x[r], scales)), splat(x[r]->scale), total);
    }
  }
}

// With Streaming, the weights come from memory and not from the cache.
template <int Rows, bool Streaming, class Strip>
__attribute__((noinline)) void multiply_half_rows(Strip strip, const std::byte* const* inputs,
                                                  float* out) {
  constexpr int kSlice = slice_vectors(Rows == 1 ? 1 : kMostInputs);
  F totals[Rows][kStripVectors] = {};
  for (int group = 0; group < strip.groups; ++group) {
    const InputGroup* x[Rows];
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const InputGroup*>(inputs[r]) + group;
    // Unrolled, the slices would be interleaved and their sums spilled. Their totals wait in
    // memory.
#pragma GCC unroll 1
    for (int first = 0; first < kStripVectors; first += kSlice) {
      add_slice<Rows, kSlice, Streaming>(strip, group, x, first, totals);
    }
  }
  store_scaled(totals, strip.last_scales(), out);
}

template <class Strip>
void multiply_halves(Strip strip, const std::byte* const* inputs, int count, float* out) {
  in_passes<kMostInputs>(count, [&](auto rows, auto streaming, int i) {
    multiply_half_rows<rows.value, streaming.value>(strip, inputs + i, out + i * kStrip);
  });
}

}  // namespace foveal::FOVEAL_TARGET
