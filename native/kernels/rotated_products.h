// A strip of rot8 times a list of inputs, on a target with a four-way dot product. A group's 64
// products are one exact 32-bit sum, whichever unit takes it, and every unit's sums go through
// `add_scaled`. So an input's results are the same to the bit however many come with it.
#pragma once

#include "kernels/reductions.h"
#include "kernels/rotation.h"
#include "kernels/strips.h"

namespace foveal::FOVEAL_TARGET {

// Each stage takes up to kLanes groups before the next begins, so that none waits for a sum across
// lanes or for a division.
inline void round_rotated(const float* input, int count, std::byte* prepared) {
  auto* out = reinterpret_cast<RotatedInput*>(prepared);
  for (int start = 0; start < count; start += kLanes * kRotated, out += kLanes) {
    const int groups = smaller(rotated_for(count - start), kLanes);
    F x[kLanes][kRotatedVectors];
    Reductions<Largest, kLanes> peaks;
    for (int first = 0; first < groups; first += 4) {
      F tops[4] = {};
      for (int g = first; g < smaller(first + 4, groups); ++g) {
        load_rotated(input, start + g * kRotated, count, x[g]);
        F top = {};
        FOVEAL_UNROLL
        for (const F v : x[g]) top = max(top, abs(v));
        tops[g - first] = top;
      }
      peaks.put(first, tops);
    }
    const F scales = max(peaks.get(0, groups) * (1.f / 127), splat(kMinScale));
    const F inverses = 1.f / scales;
    Reductions<Sum, kLanes> sums;
    for (int first = 0; first < groups; first += 4) {
      F totals[4] = {};
      for (int g = first; g < smaller(first + 4, groups); ++g) {
        U total = {};
        FOVEAL_UNROLL
        for (int v = 0; v < kRotatedVectors; v += kRunVectors) {
          total += round_run(x[g] + v, splat(inverses[g]), out[g].levels + v * kLanes);
        }
        totals[g - first] = to_float(I(total));
      }
      sums.put(first, totals);
    }
    const I offsets = round_to_int(sums.get(0, groups) * -128.f);
    for (int g = 0; g < groups; ++g) {
      // The rotation has spread any infinity or NaN to every channel.
      out[g].scale = scales[g] + x[g][0][0] * 0;
      out[g].offset = offsets[g];
    }
  }
}

FOVEAL_INLINE const RotatedInput& rotated_input(const std::byte* input, int group) {
  return reinterpret_cast<const RotatedInput*>(input)[group];
}

FOVEAL_INLINE F add_scaled(F total, I sums, F scales, const RotatedInput& x) {
  return fma(to_float(sums), scales * x.scale, total);
}

// A group's sums for Rows inputs and Vectors vectors of outputs, from `output` on.
template <bool Streaming, int Rows, int Vectors>
FOVEAL_INLINE void dot_group(const RotatedLevels& levels, int output,
                             const RotatedInput* const (&x)[Rows], I (&sums)[Rows][Vectors]) {
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (I& sum : sums[r]) sum = I{} + (kDotOperandLoss ? 0 : x[r]->offset);
  }
  FOVEAL_UNROLL
  for (int step = 0; step < kRotated / 4; ++step) {
    if (Streaming) prefetch_share<Vectors>(levels[0][0], kRotated / 4, output / kLanes, step);
    I weights[Vectors];
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      weights[v] = dot_operand(read<I>(levels[step][output + v * kLanes]));
    }
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Quad quad = load_quad(x[r]->levels, step);
      FOVEAL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], weights[v], quad);
    }
  }
}

#ifdef FOVEAL_SIMD_I8MM
constexpr int kRotatedRows = 8, kRotatedSlice = 2;

// The same for an even number of inputs. One instruction multiplies two of them by two outputs.
template <bool Streaming, int Rows, int Vectors>
FOVEAL_INLINE void matrix_group(const RotatedLevels& levels, int output,
                                const RotatedInput* const (&x)[Rows], I (&sums)[Rows][Vectors]) {
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; r += 2) {
    const I offsets = {x[r]->offset, x[r + 1]->offset, x[r]->offset, x[r + 1]->offset};
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = sums[r + 1][v] = offsets;
  }
  FOVEAL_UNROLL
  for (int step = 0; step < kRotated / 4; step += 2) {
    I weights[Vectors][2];
    FOVEAL_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (Streaming) prefetch_share<Vectors>(levels[0][0], kRotated / 4, output / kLanes, step + i);
      FOVEAL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        weights[v][i] = read<I>(levels[step + i][output + v * kLanes]);
      }
    }
    FOVEAL_UNROLL
    for (auto& pair : weights) interleave(pair[0], pair[1]);
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; r += 2) {
      const I inputs = load_eights(x[r]->levels + 4 * step, x[r + 1]->levels + 4 * step);
      FOVEAL_UNROLL
      for (int v = 0; v < 2 * Vectors; ++v) {
        I& sum = sums[r + v % 2][v / 2];
        sum = dot_matrix(sum, weights[v / 2][v % 2], inputs);
      }
    }
  }
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; r += 2) {
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) deinterleave(sums[r][v], sums[r + 1][v]);
  }
}
#else
// Twelve or sixteen sums hide the dot product's latency, and leave registers for its operands.
constexpr int kRotatedRows = kLanes == 4 ? 4 : 6, kRotatedSlice = kLanes == 4 ? 4 : 2;
#endif

// Each pass over a strip but the first brings an eighth of the next one as far as the second-level
// cache, so that its first pass does not wait for memory.
constexpr int kFetchingPasses = 8, kFetchedBytes = sizeof(RotatedLevels) / kFetchingPasses;

template <int Rows, bool Streaming>
__attribute__((noinline)) void multiply_rows(RotatedStrip strip, int pass,
                                             const std::byte* const* inputs, float* out) {
  const char* next = reinterpret_cast<const char*>(output_scales(strip) + kStrip) +
                     (pass - 1) % kFetchingPasses * strip.groups * kFetchedBytes;
  constexpr int kVectors = Rows <= 2 ? smaller(kStripVectors, 4) : kRotatedSlice;
  F totals[Rows][kStripVectors] = {};
  for (int group = 0; group < strip.groups; ++group) {
    const RotatedInput* x[Rows];
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = &rotated_input(inputs[r], group);
    if (Streaming) prefetch(scales_of(strip, group) + kWeightsAhead, 1);
    FOVEAL_UNROLL
    for (int i = 0; !Streaming && i < kFetchedBytes; i += 64) {
      __builtin_prefetch(next + group * kFetchedBytes + i, 0, 2);
    }
#pragma GCC unroll 1  // Unrolled, the slices would be interleaved and their sums spilled.
    for (int output = 0; output < kStrip; output += kVectors * kLanes) {
      I sums[Rows][kVectors];
      if (kVectors < kStripVectors) hide_from_hoisting(x);
#ifdef FOVEAL_SIMD_I8MM
      if constexpr (Rows % 2 == 0) {
        matrix_group<Streaming>(levels_of(strip, group), output, x, sums);
      } else
#endif
        dot_group<Streaming>(levels_of(strip, group), output, x, sums);
      FOVEAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const F scales = load(scales_of(strip, group) + output + v * kLanes);
        FOVEAL_UNROLL
        for (int r = 0; r < Rows; ++r) {
          F& total = totals[r][output / kLanes + v];
          total = add_scaled(total, sums[r][v], scales, *x[r]);
        }
      }
    }
  }
  store_scaled(totals, output_scales(strip), out);
}

#ifdef FOVEAL_SIMD_AMX
// One or two tiles of inputs, of which the last need not be full. The vector units copy the next
// group's inputs and scale the last group's sums while the tiles multiply.
template <int InputTiles>
void multiply_tiles(RotatedStrip strip, const std::byte* const* inputs, int count, float* out) {
  constexpr int kRows = InputTiles * kTileRows;
  alignas(64) int8_t levels[2][kRows][kRotated] = {};
  I sums[2][kRows][kStripVectors];
  F totals[kRows][kStripVectors] = {};
  for (int group = -1; group <= strip.groups; ++group) {
    if (group >= 0 && group < strip.groups) {
      const RotatedLevels& weights = levels_of(strip, group);
      prefetch(weights[0][0] + 2 * sizeof weights, sizeof weights);
      multiply_two_by<InputTiles>(levels[group % 2][0], weights[0][0], sums[group % 2][0]);
    }
    for (int r = 0; group + 1 < strip.groups && r < count; ++r) {
      write(levels[(group + 1) % 2][r], read<I>(rotated_input(inputs[r], group + 1).levels));
    }
    if (group < 1) continue;
    const uint8_t* bytes = scales_of(strip, group - 1);
    const F scales[] = {load(bytes), load(bytes + kLanes)};
    for (int r = 0; r < count; ++r) {
      const RotatedInput& x = rotated_input(inputs[r], group - 1);
      FOVEAL_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const I centred = sums[(group - 1) % 2][r][v] + x.offset;
        totals[r][v] = add_scaled(totals[r][v], centred, scales[v], x);
      }
    }
  }
  for (int r = 0; r < count; ++r) {
    store_scaled<1>({{totals[r][0], totals[r][1]}}, output_scales(strip), out + r * kStrip);
  }
}
#endif

inline void multiply_rotated(RotatedStrip strip, const std::byte* const* inputs, int count,
                             float* out) {
#ifdef FOVEAL_SIMD_AMX
  if (count >= 2 * kRotatedRows) {  // Fewer wait for memory anyway, and would leave a tile empty.
    const TileScope tiles;
    for (int i = 0; i < count; i += 2 * kTileRows) {
      const int size = smaller(count - i, 2 * kTileRows);
      const auto multiply = size > kTileRows ? multiply_tiles<2> : multiply_tiles<1>;
      multiply(strip, inputs + i, size, out + i * kStrip);
    }
    return;
  }
#endif
  in_passes<kRotatedRows>(count, [&](auto rows, auto streaming, int i) {
    multiply_rows<rows.value, streaming.value>(strip, (i + kRotatedRows - 1) / kRotatedRows,
                                               inputs + i, out + i * kStrip);
  });
}

}  // namespace foveal::FOVEAL_TARGET
