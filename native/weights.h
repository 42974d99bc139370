// The memory layout of weight matrices and of their inputs.
//
// AVX2 multiplies bytes into 16-bit sums, and widening after every product would halve its speed.
// So the 32 channels of a group are summed in 16 bits, as two halves: channels 0 and 1 modulo 4,
// and the others. Scales hold the norm of each half of the weights to kWeightNorm and of the inputs
// to kInputNorm, and by Cauchy-Schwarz no sum can overflow.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foveal {

constexpr int kGroup = 32;  // Input channels that share a scale.
constexpr int kStrip = 32;  // Outputs that are computed together.
constexpr int kWeightNorm = 200, kInputNorm = 163;
static_assert(kWeightNorm * kInputNorm <= INT16_MAX);

// weight = (level - 128) * scale * its output's scale
struct WeightGroup {
  uint8_t levels[kGroup / 4][kStrip][4];
  uint8_t scales[kStrip][2];  // One for each half.
};

// How an InputGroup lists each eight channels: as 0 1 2 3 4 5 6 7, or as 0 1 4 5 2 3 6 7.
enum class InputOrder { kChannels, kHalves };

// input = level * scale. It is never saved, so its order is whichever the products want.
struct InputGroup {
  int8_t levels[kGroup];
  float scale;
  uint16_t offsets[2];  // For each half, -128 times its sum, modulo 2^16.
};

struct Matrix {
  // If int8, a run of strips: each is its WeightGroups and then kStrip output scales, padded with
  // zeros. Otherwise floats, [outputs][inputs], where inputs is a multiple of 8.
  const std::byte* data;
  const float* bias;  // May be null.
  int outputs, inputs;
  bool int8;
};

static inline int groups_for(int inputs) { return (inputs + kGroup - 1) / kGroup; }
static inline int strips_for(int outputs) { return (outputs + kStrip - 1) / kStrip; }

static inline int64_t strip_bytes(int inputs) {
  return groups_for(inputs) * sizeof(WeightGroup) + kStrip * sizeof(float);
}

// The size of a group of inputs, once prepared for this matrix.
static inline int64_t input_group_bytes(const Matrix& matrix) {
  return matrix.int8 ? sizeof(InputGroup) : kGroup * sizeof(float);
}

}  // namespace foveal
