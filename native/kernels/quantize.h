// Rounding weights and inputs to int8, in the layout of weights.h.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr float kRoundingNorm = 2.01f;  // Rounding 16 numbers moves their norm by at most 2.
constexpr float kMinScale = 1e-18f;     // Smaller numbers' squares underflow.

// Loads the group at `start`, with zeros past `count`.
template <class T>
FOVEAL_INLINE void load_group(const T* row, int start, int count, F (&x)[kGroupVectors]) {
  T padded[kGroup];
  row += start;
  if (start + kGroup > count) {
    __builtin_memset(padded, 0, sizeof padded);
    __builtin_memcpy(padded, row, (count - start) * sizeof(T));
    row = padded;
  }
  for (int v = 0; v < kGroupVectors; ++v) x[v] = load(row + v * kLanes);
}

FOVEAL_INLINE F swap_neighbours(F a) { return F{a[1], a[0], a[3], a[2], a[5], a[4], a[7], a[6]}; }

// Joins the lanes of each half: the first's result is in lanes 0 and 1, the second's in 2 and 3.
template <class Join>
FOVEAL_INLINE F4 by_half(F a, Join join) {
  a = join(a, swap_neighbours(a));
  return join(F4{a[0], a[1], a[2], a[3]}, F4{a[4], a[5], a[6], a[7]});
}

// For each half, the least scale that holds its norm to `norm` and its `peaks` to 127.
FOVEAL_INLINE F4 half_scales(const F (&x)[kGroupVectors], F peaks, int norm) {
  F squares = {};
  for (const F v : x) squares += v * v;
  const F4 for_norm = sqrt(by_half(squares, kAdd)) * (1 / (norm - kRoundingNorm));
  const F4 for_peak = by_half(peaks, kLarger) * (1.f / 127) + kMinScale;
  return kLarger(for_peak, for_norm);  // In this order, NaN is kept.
}

template <class T>
void pack_output(const T* row, int inputs, int output, WeightGroup* groups, float* output_scale) {
  F x[kGroupVectors];
  const auto scales_at = [&](int group) FOVEAL_LAMBDA {
    load_group(row, group * kGroup, inputs, x);
    return half_scales(x, max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3]))), kWeightNorm);
  };
  F4 top = {}, poison = {};
  for (int group = 0; group < groups_for(inputs); ++group) {
    const F4 scales = scales_at(group);
    top = kLarger(scales, top);
    poison += scales * 0;
  }
  const float unit = larger(top[0], top[2]) / 254.5f;
  *output_scale = unit + poison[0] + poison[2];
  for (int group = 0; group < groups_for(inputs); ++group) {
    const F4 needed = scales_at(group) / unit;
    uint8_t* scales = groups[group].scales[output];
    for (int half = 0; half < 2; ++half)
      scales[half] = uint8_t(smaller(needed[2 * half], 254.f)) + 1;
    const float a = 1 / (scales[0] * unit), b = 1 / (scales[1] * unit);
    const F inverse = {a, a, b, b, a, a, b, b};
    int8_t levels[kGroup];
    for (int v = 0; v < kGroupVectors; v += 2) {
      store_int8(levels + v * kLanes,
                 {round_to_int(x[v] * inverse), round_to_int(x[v + 1] * inverse)});
    }
    for (int i = 0; i < kGroup / 4; ++i) {
      write(groups[group].levels[i][output], read<uint32_t>(levels + 4 * i) ^ 0x80808080);
    }
  }
}

inline void pack_strip(const void* rows, Storage storage, int outputs, int inputs,
                       std::byte* strip) {
  if (outputs < kStrip) __builtin_memset(strip, 0, strip_bytes(inputs));
  auto* groups = reinterpret_cast<WeightGroup*>(strip);
  auto* scales = reinterpret_cast<float*>(groups + groups_for(inputs));
  with_storage(storage, [&](auto type) {
    for (int output = 0; output < outputs; ++output) {
      const auto* row = static_cast<const decltype(type)*>(rows) + int64_t(output) * inputs;
      pack_output(row, inputs, output, groups, scales + output);
    }
  });
}

FOVEAL_INLINE void quantize_group(const F (&x)[kGroupVectors], InputGroup& group) {
  // One instruction adds two neighbours' products and saturates, so their sum is held too.
  F peaks = {};
  for (const F v : x) peaks = max(max(abs(v), abs(v + swap_neighbours(v))), peaks);
  const F4 scales = half_scales(x, peaks, kInputNorm);
  group.scale = larger(scales[0], scales[2]) + (scales[0] + scales[2]) * 0;
  const float inverse = 1 / group.scale;
  U total = {};
  for (int v = 0; v < kGroupVectors; v += 2) {
    const I a = round_to_int(x[v] * inverse), b = round_to_int(x[v + 1] * inverse);
    store_int8(group.levels + v * kLanes, {a, b});
    total -= U(a) + U(b);
  }
  group.offsets[0] = uint16_t(128 * (total[0] + total[1] + total[4] + total[5]));
  group.offsets[1] = uint16_t(128 * (total[2] + total[3] + total[6] + total[7]));
}

inline void prepare_input(const Matrix& matrix, const float* input, int count,
                          std::byte* prepared) {
  for (int group = 0; group < groups_for(count); ++group) {
    F x[kGroupVectors];
    load_group(input, group * kGroup, count, x);
    if (matrix.int8) {
      quantize_group(x, reinterpret_cast<InputGroup*>(prepared)[group]);
    } else {
      __builtin_memcpy(prepared + group * sizeof x, x, sizeof x);
    }
  }
}

}  // namespace foveal::FOVEAL_TARGET
