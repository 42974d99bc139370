// Compiled once, for the portable target.
#include "repack.h"

#include "formats/formats.h"
#include "kernels/rotation.h"

namespace foveal {

using namespace FOVEAL_TARGET;

namespace {

template <class Block>
void repack_blocks(const Block* strip, const uint8_t* rows, int outputs, int inputs) {
  const int64_t blocks = inputs / (Block::kGroups * kGroup), size = sizeof(Block) / kStrip;
  for (int64_t b = 0; b < blocks; ++b) {
    Block& block = const_cast<Block&>(strip[b]);
    for (int output = 0; output < outputs; ++output) {
      block.pack(rows + (output * blocks + b) * size, output);
    }
  }
}

// The rows lie in one vector of the strip, whose other lanes are loaded and dropped.
template <class Block>
void unpack_lanes(const Block* strip, int first, int count, int64_t inputs, float* out) {
  constexpr int kPartSteps = kGroup / 4 / Block::kParts;
  const int output = first / kLanes * kLanes;
  for (int64_t c = 0; c < inputs; c += 4 * kPartSteps) {
    const Block& block = strip[c / kGroup / Block::kGroups];
    const int group = c / kGroup % Block::kGroups, start = c % kGroup / 4;
    const Scales scales = block.load_scales(group, start / kPartSteps, output);
    for (int i = 0; i < kPartSteps; ++i) {
      const I levels = block.load_levels(group, start + i, output);
      for (int row = 0; row < count; ++row) {
        const int lane = first - output + row, four = levels[lane];
        const auto level = [&](int k) { return float((four >> 8 * k & 255) - Block::kZero); };
        write(
            out + row * inputs + c + 4 * i,
            F4{level(0), level(1), level(2), level(3)} * scales.scale[lane] + scales.offset[lane]);
      }
    }
  }
}

void unpack_int8(const std::byte* strip, int output, int inputs, float* out) {
  const auto* groups = reinterpret_cast<const WeightGroup*>(strip);
  const float scale = reinterpret_cast<const float*>(groups + groups_for(inputs))[output];
  for (int c = 0; c < inputs; ++c) {
    const WeightGroup& group = groups[c / kGroup];
    const int level = group.levels[c % kGroup / 4][output][c % 4] - 128;
    out[c] = float(level * group.scales[output][c % 4 / 2]) * scale;
  }
}

void unpack_rotated(RotatedStrip strip, int output, int inputs, float* out) {
  for (int group = 0, start = 0; group < strip.groups; ++group, start += kRotated) {
    uint8_t levels[kRotated];
    for (int step = 0; step < kRotated / 4; ++step) {
      __builtin_memcpy(levels + 4 * step, levels_of(strip, group)[step][output], 4);
    }
    const float scale = scales_of(strip, group)[output] * output_scales(strip)[output];
    F x[kRotatedVectors];
    for (int v = 0; v < kRotatedVectors; ++v) x[v] = (load(levels + v * kLanes) - 128) * scale;
    rotate_back(x);
    __builtin_memcpy(out + start, x, smaller(inputs - start, kRotated) * sizeof(float));
  }
}

template <class T>
void unpack_floats(const T* weights, int64_t count, float* out) {
  int64_t c = 0;
  for (; c + kLanes <= count; c += kLanes) store(out + c, load(weights + c));
  const F rest = load_first(weights + c, int(count - c));
  __builtin_memcpy(out + c, &rest, (count - c) * sizeof(float));
}

}  // namespace

void repack_strip(Format format, const uint8_t* rows, int outputs, int inputs, std::byte* strip) {
  if (outputs < kStrip) __builtin_memset(strip, 0, strip_bytes(format, inputs));
  with_blocks(format, strip, [&](auto* blocks) { repack_blocks(blocks, rows, outputs, inputs); });
}

void unpack_rows(const Matrix& matrix, int64_t first, int count, float* out) {
  const int64_t inputs = matrix.inputs;
  const std::byte* strip = strip_at(matrix, first / kStrip);
  const int begin = first % kStrip, end = begin + count;
  if (input_form(matrix) == InputForm::kFloats) {
    with_floats(matrix,
                [&](auto* rows) { unpack_floats(rows + first * inputs, count * inputs, out); });
  } else if (matrix.format == Format::kInt8) {
    for (int i = 0; i < count; ++i) unpack_int8(strip, begin + i, inputs, out + i * inputs);
  } else if (matrix.format == Format::kRot8) {
    for (int i = 0; i < count; ++i) {
      unpack_rotated(rotated_strip(strip, inputs), begin + i, inputs, out + i * inputs);
    }
  } else {
    for (int row = begin, stop; row < end; row = stop) {
      stop = smaller((row / kLanes + 1) * kLanes, end);
      with_blocks(matrix.format, strip, [&](auto* blocks) {
        unpack_lanes(blocks, row, stop - row, inputs, out + (row - begin) * inputs);
      });
    }
  }
}

}  // namespace foveal
