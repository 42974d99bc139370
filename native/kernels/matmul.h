// A strip of a weight matrix times a list of inputs. Each input's arithmetic is the same however
// many come with it, so decoding and prefill agree to the bit.
#pragma once

#include "kernels/block_products.h"
#include "kernels/half_products.h"
#ifdef FOVEAL_DOT_PRODUCT
#include "kernels/rotated_products.h"
#endif

namespace foveal::FOVEAL_TARGET {

#ifndef FOVEAL_DOT_PRODUCT
constexpr auto round_rotated = nullptr;

inline void multiply_rotated(RotatedStrip strip, const std::byte* const* inputs, int count,
                             float* out) {
  multiply_halves(RotatedHalves{strip}, inputs, count, out);
}
#endif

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
    FOVEAL_BASE::multiply_blocks(matrix, strip, inputs, count, out);
  } else if (matrix.format == Format::kInt8) {
    const auto* weights = reinterpret_cast<const WeightGroup*>(strip_at(matrix, strip));
    multiply_halves(Int8Halves{weights, groups_for(matrix.inputs)}, inputs, count, out);
  } else if (matrix.format == Format::kRot8) {
    multiply_rotated(rotated_strip(strip_at(matrix, strip), matrix.inputs), inputs, count, out);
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
