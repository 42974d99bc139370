// The formats of weight matrices, and the forms that their inputs take. native/formats/ holds the
// layouts of the block formats.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foveal {

constexpr int kGroup = 32;  // Input channels that share a scale.
constexpr int kStrip = 32;  // Outputs that are computed together.

// AVX2 multiplies bytes into 16-bit sums, and widening after every product would halve its speed.
// So int8 sums the 32 channels of a group in 16 bits, as two halves: channels 0 and 1 modulo 4, and
// the others. Scales hold the norm of each half of the weights to kWeightNorm and of the inputs to
// kInputNorm, and by Cauchy-Schwarz no sum can overflow.
constexpr int kWeightNorm = 200, kInputNorm = 163;
static_assert(kWeightNorm * kInputNorm <= INT16_MAX);

constexpr float kMinScale = 1e-18f;  // Smaller numbers' squares underflow.

// A group of an int8 strip: weight = (level - 128) * scale * its output's scale
struct WeightGroup {
  uint8_t levels[kGroup / 4][kStrip][4];
  uint8_t scales[kStrip][2];  // One for each half.
};

// How an InputGroup lists each eight channels: as 0 1 2 3 4 5 6 7, or as 0 1 4 5 2 3 6 7.
enum class InputOrder { kChannels, kHalves };

// What int8 multiplies: input = level * scale. It is never saved, so its order is whichever the
// products want.
struct InputGroup {
  int8_t levels[kGroup];
  float scale;
  uint16_t offsets[2];  // For each half, -128 times its sum, modulo 2^16.
};

// rot8 rotates each kRotated channels of its weights and of its inputs alike, which keeps their
// product. One scale then serves them all, so a dot product or a matrix unit adds them in one sum.
// A weight is (level - 128) * its group's scale * its output's scale, before it is rotated back.
constexpr int kRotated = 64;
constexpr uint64_t kRotationSigns = 0x2D1C9F47B3E86A05;  // A set bit negates that channel first.

// Without a dot product, rot8 is summed as int8 is, in halves of 32 channels. The inputs give up
// more, so that the weights lose next to nothing on the other CPUs.
constexpr int kRotatedWeightNorm = 232, kRotatedInputNorm = 141;
static_assert(kRotatedWeightNorm * kRotatedInputNorm <= INT16_MAX);

using RotatedLevels = uint8_t[kRotated / 4][kStrip][4];

// Two groups' scales fill a cache line. A strip's last pair lacks the levels of a missing group.
struct RotatedPair {
  uint8_t scales[2][kStrip];
  RotatedLevels levels[2];
};

struct RotatedStrip {
  const RotatedPair* pairs;  // Then kStrip output scales.
  int groups;
};

// What rot8 multiplies with a dot product. Without one, two InputGroups take its place.
struct alignas(16) RotatedInput {
  int8_t levels[kRotated];
  float scale;
  int32_t offset;  // -128 times the sum of the levels.
};
static_assert(sizeof(RotatedInput) == 2 * sizeof(InputGroup));

// The sum of some of an input's levels, which a weight's zero point or offset multiplies.
struct LevelSum {
  int16_t halves[2];  // Of channels 0 and 1 modulo 4, and of the others.
  float total;
};

// What every block format multiplies: input = level * scale, with levels from -127 to 127.
// A channel that holds over a quarter of its group's magnitude would set the scale, and leave the
// others few levels. So it is kept apart, unrounded, as the group's outlier, and its level is 0.
struct BlockInput {
  int8_t levels[kGroup];
  float scale;
  LevelSum sum;
  LevelSum part_sums[2];  // Of the first 16 channels, and of the last.
  float outlier;
  uint16_t outlier_channel, has_outlier;
};

// Floats padded to whole groups, InputGroups, RotatedInputs or BlockInputs.
enum class InputForm { kFloats, kInt8, kRotated, kBlocks };
constexpr int kInputForms = 4;

// Floats are stored as [outputs][inputs]. Every other format is a run of strips, the last padded
// with zeros. An int8 strip is its WeightGroups and then kStrip output scales. The block formats
// hold the numbers of the GGUF types of the same names, in as many bytes.
// clang-format off
enum class Format {
  kFloat32, kFloat16, kBFloat16, kInt8, kRot8,
  kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS, kMXFP4,
};
// clang-format on

struct FormatInfo {
  const char* name;
  InputForm input_form;
  int block_channels, block_bytes;  // Of one output.
};

// In the order of Format.
constexpr FormatInfo kFormats[] = {
    {"float32", InputForm::kFloats, 1, 4},
    {"float16", InputForm::kFloats, 1, 2},
    {"bfloat16", InputForm::kFloats, 1, 2},
    {"int8", InputForm::kInt8, kGroup, sizeof(WeightGroup) / kStrip},
    {"rot8", InputForm::kRotated, kRotated, kRotated + 1},
    {"q8_0", InputForm::kBlocks, 32, 34},
    {"q4_0", InputForm::kBlocks, 32, 18},
    {"q4_1", InputForm::kBlocks, 32, 20},
    {"q5_0", InputForm::kBlocks, 32, 22},
    {"q5_1", InputForm::kBlocks, 32, 24},
    {"q2_k", InputForm::kBlocks, 256, 84},
    {"q3_k", InputForm::kBlocks, 256, 110},
    {"q4_k", InputForm::kBlocks, 256, 144},
    {"q5_k", InputForm::kBlocks, 256, 176},
    {"q6_k", InputForm::kBlocks, 256, 210},
    {"iq4_nl", InputForm::kBlocks, 32, 18},
    {"iq4_xs", InputForm::kBlocks, 256, 136},
    {"mxfp4", InputForm::kBlocks, 32, 17},
};
constexpr int kFormatCount = sizeof kFormats / sizeof(FormatInfo);

struct Matrix {
  const std::byte* data;
  const float* bias;    // May be null.
  int outputs, inputs;  // A block format's inputs fill whole blocks.
  Format format;
  int spacing = 1;  // For floats: 2 where its rows and biases alternate with another matrix's.
};

static constexpr const FormatInfo& info_of(Format format) { return kFormats[int(format)]; }
static inline InputForm input_form(const Matrix& m) { return info_of(m.format).input_form; }

static inline int groups_for(int inputs) { return (inputs + int64_t(kGroup) - 1) / kGroup; }
static inline int rotated_for(int inputs) { return (inputs + int64_t(kRotated) - 1) / kRotated; }
static inline int strips_for(int outputs) { return (outputs + int64_t(kStrip) - 1) / kStrip; }

// What one output takes.
static inline int64_t row_bytes(Format format, int inputs) {
  const FormatInfo& info = info_of(format);
  if (format == Format::kInt8)
    return int64_t(groups_for(inputs)) * info.block_bytes + sizeof(float);
  if (format == Format::kRot8) {
    const int64_t groups = rotated_for(inputs);
    return groups * info.block_bytes + groups % 2 + sizeof(float);
  }
  return int64_t(inputs / info.block_channels) * info.block_bytes;
}

static inline int64_t strip_bytes(Format format, int inputs) {
  return kStrip * row_bytes(format, inputs);
}

static inline int64_t matrix_bytes(Format format, int outputs, int inputs) {
  if (info_of(format).input_form == InputForm::kFloats) return outputs * row_bytes(format, inputs);
  return strips_for(outputs) * strip_bytes(format, inputs);
}

static inline const std::byte* strip_at(const Matrix& matrix, int64_t strip) {
  return matrix.data + strip * strip_bytes(matrix.format, matrix.inputs);
}

static inline RotatedStrip rotated_strip(const std::byte* strip, int inputs) {
  return {reinterpret_cast<const RotatedPair*>(strip), rotated_for(inputs)};
}

static inline const RotatedLevels& levels_of(RotatedStrip strip, unsigned group) {
  return strip.pairs[group / 2].levels[group % 2];
}

static inline const uint8_t* scales_of(RotatedStrip strip, unsigned group) {
  return strip.pairs[group / 2].scales[group % 2];
}

static inline const float* output_scales(RotatedStrip strip) {
  return reinterpret_cast<const float*>(&levels_of(strip, strip.groups - 1) + 1);
}

// What so many channels of an input take, padded to whole groups.
static inline int64_t input_bytes(InputForm form, int channels) {
  if (form == InputForm::kRotated) return rotated_for(channels) * sizeof(RotatedInput);
  if (form == InputForm::kFloats) return groups_for(channels) * kGroup * sizeof(float);
  return groups_for(channels) *
         (form == InputForm::kInt8 ? sizeof(InputGroup) : sizeof(BlockInput));
}

}  // namespace foveal
