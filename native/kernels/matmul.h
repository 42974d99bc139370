// A strip of a weight matrix times a list of inputs. Each input's arithmetic is the same however
// many come with it, so decoding and prefill agree to the bit.
#pragma once

#include "kernels/block_products.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kSteps = HalfSums::kSteps;
// Whose sums fit in registers. With two steps at once, they also share the cost of arranging them.
constexpr int kMostInputs = kSteps == 2 ? 4 : kLanes == 16 ? 6 : 2;
constexpr int kWeightsAhead = 2048;  // Bytes; the hardware's prefetcher stops at each page.

// How many of a strip's vectors to take at once, so that their sums fill at most half the
// registers.
constexpr int slice_vectors(int rows) {
  int vectors = smaller(kStripVectors, 4);
  while (rows * vectors * kSteps > kRegisters / 2) vectors /= 2;
  return vectors;
}

// Adds one group's products to the totals of Vectors vectors, from `first` on.
template <int Rows, int Vectors, bool Streaming>
FOVEAL_INLINE void add_slice(const WeightGroup& w, const InputGroup* const (&x)[Rows], int first,
                             F (&totals)[Rows][kStripVectors]) {
  HalfSums sums[Rows][Vectors];
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    for (HalfSums& sum : sums[r]) sum.start(*x[r]);
  }
  if (Streaming && first == 0) prefetch(w.scales[0] + kWeightsAhead, sizeof w.scales);
  FOVEAL_UNROLL
  for (int step = 0; step < kGroup / 4; step += kSteps) {
    if (Streaming) {  // As much as this turn reads, but in the order of memory.
      const int done = first * (kGroup / 4) + step * Vectors;
      prefetch(w.levels[0][0] + done * sizeof(I) + kWeightsAhead, kSteps * Vectors * sizeof(I));
    }
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      I levels[kSteps];
      FOVEAL_UNROLL
      for (int i = 0; i < kSteps; ++i)
        levels[i] = read<I>(w.levels[step + i][(first + v) * kLanes]);
      HalfSums::arrange(levels);
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v].add(levels, *x[r], step);
    }
  }
  FOVEAL_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const I scales = load_byte_pairs(w.scales[(first + v) * kLanes]);
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      F& total = totals[r][first + v];
      total = fma(to_float(sums[r][v].total(*x[r], scales)), splat(x[r]->scale), total);
    }
  }
}

// With Streaming, the weights come from memory and not from the cache.
template <int Rows, bool Streaming>
FOVEAL_INLINE void multiply_int8(const WeightGroup* weights, int groups,
                                 const std::byte* const* inputs, float* out) {
  constexpr int kSlice = slice_vectors(Rows == 1 ? 1 : kMostInputs);
  F totals[Rows][kStripVectors] = {};
  for (int group = 0; group < groups; ++group) {
    const InputGroup* x[Rows];
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const InputGroup*>(inputs[r]) + group;
    // Unrolled, the slices would be interleaved and their sums spilled. Their totals wait in
    // memory.
#pragma GCC unroll 1
    for (int first = 0; first < kStripVectors; first += kSlice) {
      add_slice<Rows, kSlice, Streaming>(weights[group], x, first, totals);
    }
  }
  const float* scales = reinterpret_cast<const float*>(weights + groups);
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      store(out + r * kStrip + v * kLanes, totals[r][v] * load(scales + v * kLanes));
    }
  }
}

// Four outputs, from `output` on. Past the last, it repeats that one.
template <int Rows, class T>
void multiply_floats(const Matrix& matrix, const T* rows, int output,
                     const std::byte* const* inputs, float* out) {
  const int64_t stride = int64_t(matrix.inputs) * matrix.spacing;
  const T* weights[4];
  for (int k = 0; k < 4; ++k) weights[k] = rows + smaller(output + k, matrix.outputs - 1) * stride;
  F sums[Rows][4] = {};
  const auto add = [&](int c, auto load_weights) FOVEAL_LAMBDA {
    FOVEAL_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (Rows == 1) __builtin_prefetch(weights[k] + 4 * stride + c);
      const F w = load_weights(weights[k] + c);
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[r][k] = fma(w, load(reinterpret_cast<const float*>(inputs[r]) + c), sums[r][k]);
      }
    }
  };
  int c = 0;
  for (; c + kLanes <= matrix.inputs; c += kLanes) {
    add(c, [](const T* p) FOVEAL_LAMBDA { return load(p); });
  }
  if (const int rest = matrix.inputs - c) {  // The inputs are padded, but the weights are not.
    add(c, [&](const T* p) FOVEAL_LAMBDA { return load_first(p, rest); });
  }
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) write(out + r * kStrip, sum_each(sums[r]));
}

inline void multiply(const Matrix& matrix, int strip, const std::byte* const* inputs, int count,
                     float* out) {
  const int first = strip * kStrip;
  if (input_form(matrix) == InputForm::kBlocks) {
    multiply_blocks(matrix, strip, inputs, count, out);
  } else if (matrix.format == Format::kInt8) {
    const auto* weights = reinterpret_cast<const WeightGroup*>(strip_at(matrix, strip));
    const int groups = groups_for(matrix.inputs);
    // The fewest inputs go first, while the weights arrive.
    int i = (count - 1) % kMostInputs + 1;
    with_count<kMostInputs>(
        i, [&](auto rows) { multiply_int8<rows.value, true>(weights, groups, inputs, out); });
    for (; i < count; i += kMostInputs) {
      multiply_int8<kMostInputs, false>(weights, groups, inputs + i, out + i * kStrip);
    }
  } else {
    with_floats(matrix, [&](auto* weights) {
      in_groups<3>(count, [&](auto rows, int i) {
        for (int k = 0; k < kStrip; k += 4) {
          multiply_floats<rows.value>(matrix, weights, first + k, inputs + i, out + i * kStrip + k);
        }
      });
    });
  }
  if (!matrix.bias) return;
  const int outputs = smaller(matrix.outputs - first, kStrip);
  for (int i = 0; i < count; ++i) {
    for (int k = 0; k < outputs; ++k)
      out[i * kStrip + k] += matrix.bias[(first + k) * matrix.spacing];
  }
}

}  // namespace foveal::FOVEAL_TARGET
