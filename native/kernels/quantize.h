// Rounding weights and inputs to int8, in the layouts of weights.h.
#pragma once

#include "kernels/eights.h"
#include "kernels/rotation.h"

namespace foveal::FOVEAL_TARGET {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr float kRoundingNorm = 2.01f;  // Rounding 16 numbers moves their norm by at most 2.

constexpr auto kMax = [](F a, F b) FOVEAL_LAMBDA { return max(a, b); };

// Joins the lanes of each half: the first's result is in lanes 0 and 1, the second's in 2 and 3.
template <class Join>
FOVEAL_INLINE F4 by_half(Eight a, Join join) {
  for (F& part : a.parts) part = join(part, swap_lanes<1>(part));
  return join(a.four(0), a.four(1));
}

// For each half, the least scale that holds its norm to `norm` and its `peaks` to 127.
FOVEAL_INLINE F4 half_scales(const F* x, const Eight& peaks, int norm) {
  Eight squares;
  FOVEAL_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) squares += x[v] * x[v];
  const F4 for_norm = sqrt(by_half(squares, kAdd)) * (1 / (norm - kRoundingNorm));
  const F4 for_peak = by_half(peaks, kLarger) * (1.f / 127) + kMinScale;
  return kLarger(for_peak, for_norm);  // In this order, NaN is kept.
}

FOVEAL_INLINE F4 weight_scales(const F* x, int norm) {
  Eight peaks;
  FOVEAL_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) peaks.join(abs(x[v]), kMax);
  return half_scales(x, peaks, norm);
}

FOVEAL_INLINE U round_group(const F* x, F inverse, int8_t* levels) {
  static_assert(2 * kRunVectors == kGroupVectors);
  return round_run(x, inverse, levels) + round_run(x + kRunVectors, inverse, levels + kGroup / 2);
}

// Rounds a group of one output's weights into levels[kGroup / 4][kStrip][4].
FOVEAL_INLINE void round_weights(const F* x, F inverse, int output, uint8_t (*levels)[kStrip][4]) {
  int8_t rounded[kGroup];
  round_group(x, inverse, rounded);
  for (int i = 0; i < kGroup / 4; ++i) {
    write(levels[i][output], read<uint32_t>(rounded + 4 * i) ^ 0x80808080);
  }
}

// The least whole number of units, from 1 to 255, above `units`.
FOVEAL_INLINE uint8_t whole_scale(float units) { return uint8_t(smaller(units, 254.f)) + 1; }

template <class T>
void pack_output(const T* row, int inputs, int output, WeightGroup* groups, float* output_scale) {
  F x[kGroupVectors];
  const auto scales_at = [&](int group) FOVEAL_LAMBDA {
    load_padded(row, group * kGroup, inputs, x);
    return weight_scales(x, kWeightNorm);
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
    for (int half = 0; half < 2; ++half) scales[half] = whole_scale(needed[2 * half]);
    const float a = 1 / (scales[0] * unit), b = 1 / (scales[1] * unit);
    F inverse;
    for (int i = 0; i < kLanes; ++i) inverse[i] = i & 2 ? b : a;
    round_weights(x, inverse, output, groups[group].levels);
  }
}

template <class T>
void pack_rotated(const T* row, int inputs, int output, RotatedPair* pairs, float* output_scale) {
  F x[kRotatedVectors];
  const auto scale_at = [&](int group) FOVEAL_LAMBDA {
    load_rotated(row, group * kRotated, inputs, x);
    const F4 scales = kLarger(weight_scales(x, kRotatedWeightNorm),
                              weight_scales(x + kGroupVectors, kRotatedWeightNorm));
    return larger(scales[0], scales[2]);  // A NaN would be in all four halves.
  };
  float top = 0, poison = 0;
  for (int group = 0; group < rotated_for(inputs); ++group) {
    const float scale = scale_at(group);
    top = larger(scale, top);
    poison += scale * 0;
  }
  const float unit = top / 254.5f;
  *output_scale = unit + poison;
  for (int group = 0; group < rotated_for(inputs); ++group) {
    RotatedPair& pair = pairs[group / 2];
    const uint8_t scale = pair.scales[group % 2][output] = whole_scale(scale_at(group) / unit);
    const F inverse = splat(1 / (scale * unit));
    round_weights(x, inverse, output, pair.levels[group % 2]);
    round_weights(x + kGroupVectors, inverse, output, pair.levels[group % 2] + kGroup / 4);
  }
}

inline void pack_strip(Format format, const void* rows, Storage storage, int outputs, int inputs,
                       std::byte* strip) {
  const int64_t bytes = strip_bytes(format, inputs);
  __builtin_memset(strip, 0, bytes);
  auto* scales = reinterpret_cast<float*>(strip + bytes) - kStrip;
  with_storage(storage, [&](auto type) {
    for (int output = 0; output < outputs; ++output) {
      const auto* row = static_cast<const decltype(type)*>(rows) + int64_t(output) * inputs;
      if (format == Format::kInt8) {
        pack_output(row, inputs, output, reinterpret_cast<WeightGroup*>(strip), scales + output);
      } else {
        pack_rotated(row, inputs, output, reinterpret_cast<RotatedPair*>(strip), scales + output);
      }
    }
  });
}

// From InputOrder::kChannels to kHalves.
FOVEAL_INLINE void gather_halves(int8_t* levels) {
  using Pairs = uint16_t __attribute__((vector_size(16)));
  FOVEAL_UNROLL
  for (int c = 0; c < kGroup; c += sizeof(Pairs)) {
    const Pairs p = read<Pairs>(levels + c);
    write(levels + c, Pairs{p[0], p[2], p[1], p[3], p[4], p[6], p[5], p[7]});
  }
}

FOVEAL_INLINE void quantize_group(const F* x, int norm, InputOrder order, InputGroup& group) {
  // One instruction adds two neighbours' products and saturates, so their sum is held too.
  Eight peaks;
  FOVEAL_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    peaks.join(max(abs(x[v]), abs(x[v] + swap_lanes<1>(x[v]))), kMax);
  }
  const F4 scales = half_scales(x, peaks, norm);
  group.scale = larger(scales[0], scales[2]) + (scales[0] + scales[2]) * 0;
  const U total = round_group(x, splat(1 / group.scale), group.levels);
  if (order == InputOrder::kHalves) gather_halves(group.levels);
  uint32_t sums[2] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) sums[i / 2 % 2] -= total[i];
  for (int half = 0; half < 2; ++half) group.offsets[half] = uint16_t(128 * sums[half]);
}

FOVEAL_INLINE float peak_of(const F (&x)[kGroupVectors]) {
  F peaks = {};
  FOVEAL_UNROLL
  for (const F v : x) peaks = max(peaks, abs(v));
  return largest(peaks);
}

// Moves the first channel whose magnitude is `peak` out of x.
FOVEAL_INLINE void take_outlier(F (&x)[kGroupVectors], float peak, BlockInput& group) {
  uint32_t places = 0;
  FOVEAL_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) places |= lane_bits(abs(x[v]) == peak) << v * kLanes;
  const int channel = __builtin_ctz(places);
  group.outlier = x[channel / kLanes][channel % kLanes];
  group.outlier_channel = uint16_t(channel);
  I lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  FOVEAL_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) x[v] = F(I(x[v]) & (lanes != channel - v * kLanes));
}

FOVEAL_INLINE void quantize_group(F (&x)[kGroupVectors], BlockInput& group) {
  Eight magnitudes;
  F poison = {};
  FOVEAL_UNROLL
  for (const F v : x) {
    magnitudes += abs(v);
    poison += v * 0;  // NaN if any input is not finite.
  }
  float peak = peak_of(x);
  group.outlier = group.outlier_channel = 0;
  group.has_outlier = peak > sum(magnitudes) / 4;
  if (group.has_outlier) {
    take_outlier(x, peak, group);
    peak = peak_of(x);
  }
  group.scale = larger(peak * (1.f / 127), kMinScale) + sum(poison);
  const F inverse = splat(1 / group.scale);
  group.sum = {};
  FOVEAL_UNROLL
  for (int part = 0; part < 2; ++part) {
    const U total = round_run(x + part * kRunVectors, inverse, group.levels + part * kGroup / 2);
    LevelSum& sum = group.part_sums[part];
    uint32_t halves[2] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) halves[i / 2 % 2] += total[i];
    for (int half = 0; half < 2; ++half) {
      group.sum.halves[half] += sum.halves[half] = int16_t(halves[half]);
    }
    group.sum.total += sum.total = float(sum.halves[0] + sum.halves[1]);
  }
}

inline void prepare_rotated(const float* input, int count, InputOrder order, InputGroup* groups) {
  for (int start = 0; start < count; start += kRotated) {
    F x[kRotatedVectors];
    load_rotated(input, start, count, x);
    quantize_group(x, kRotatedInputNorm, order, *groups++);
    quantize_group(x + kGroupVectors, kRotatedInputNorm, order, *groups++);
  }
}

inline void prepare_input(InputForm form, const float* input, int count, InputOrder order,
                          std::byte* prepared) {
  auto* groups = reinterpret_cast<InputGroup*>(prepared);
  if (form == InputForm::kRotated) return prepare_rotated(input, count, order, groups);
  for (int group = 0; group < groups_for(count); ++group) {
    F x[kGroupVectors];
    load_padded(input, group * kGroup, count, x);
    if (form == InputForm::kInt8) {
      quantize_group(x, kInputNorm, order, groups[group]);
    } else if (form == InputForm::kBlocks) {
      quantize_group(x, reinterpret_cast<BlockInput*>(prepared)[group]);
    } else {
      __builtin_memcpy(prepared + group * sizeof x, x, sizeof x);
    }
  }
}

}  // namespace foveal::FOVEAL_TARGET
