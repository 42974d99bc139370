// Storing rows, and coding a finished block. No step here fuses a multiply with an add, so every
// instruction set writes the same bytes.
#pragma once

#include "kernels/eights.h"
#include "kernels/nibbles.h"

namespace foveal::FOVEAL_TARGET {

constexpr float kMinStep = 1e-20f;

FOVEAL_INLINE F round_if_float16_holds(F x) {
  Float16 halves[kLanes];
  store(halves, x);
  const F rounded = load(halves);
  return choose(abs(rounded) < kInfinity, rounded, x);
}

// Returns false if a finite number overflowed.
template <class T>
bool store_row(const Index& index, const float* source, T* row) {
  const int dim = index.dim, width = index.width;
  const bool rounds = index.rounds_to_float16 && index.storage == Storage::kFloat32;
  I overflow = {};
  for (int c = 0; c < width; c += kLanes) {
    F x = {};
    if (c + kLanes <= dim) {
      x = load(source + c);
    } else {
      for (int i = c; i < dim; ++i) x[i - c] = source[i];
    }
    store(row + c, rounds ? round_if_float16_holds(x) : x);
    overflow |= (abs(x) < kInfinity) & (abs(load(row + c)) == kInfinity);
  }
  return lane_bits(overflow) == 0;
}

inline bool store_token(const Index& index, int64_t head, int64_t token, const float* key,
                        const float* value) {
  return with_storage(index.storage, [&](auto type) {
    using T = decltype(type);
    return store_row(index, key, key_row<T>(index, head, token)) &&
           store_row(index, value, value_row<T>(index, head, token));
  });
}

// Finds each channel's minimum and step. Returns false if a row is not finite.
template <class T>
bool fit_grid(const T* rows, int width, float* minimum, float* step) {
  F poison = {};
  for (int c = 0; c < width; c += kLanes) {
    F low = splat(kInfinity), high = -low;
    for (int token = 0; token < kBlock; ++token) {
      const F x = load(rows + token * width + c);
      low = min(x, low);
      high = max(x, high);
      poison += x * 0.f;
    }
    store(minimum + c, low);
    store(step + c, max((high - low) / float(kLevels), splat(kMinStep)));
  }
  return sum(poison) == 0.f;
}

FOVEAL_INLINE I nearest_code(F steps) { return round_to_int(min(max(steps, F{}), splat(kLevels))); }

template <class T>
void encode_keys(const T* rows, int dim, int width, const Record& record) {
  BlockHeader& header = *record.header;
  const bool finite = fit_grid(rows, width, record.key_min, record.key_step);
  float residuals[kBlock];
  for (int token = 0; token < kBlock; ++token) {
    Eight residual;
    F spread = {};  // Of quarters, so its sum is exact in any order.
    for (int start = 0; start < width; start += kWidthUnit) {
      Run codes;
      FOVEAL_UNROLL
      for (int i = 0; i < kRunVectors; ++i) {
        const int c = start + i * kLanes;
        const F steps =
            (load(rows + token * width + c) - load(record.key_min + c)) / load(record.key_step + c);
        codes[i] = nearest_code(steps);
        const F error = steps - to_float(codes[i]), centred = to_float(codes[i]) - kMidCode;
        residual += error * error;
        spread += centred * centred;
      }
      int8_t bytes[kWidthUnit];
      store_int8(bytes, codes);
      for (int i = 0; i < kWidthUnit; i += 8) {
        write(record.key_codes + nibble_byte(width, token, start + i),
              read<uint32_t>(bytes + i) | read<uint32_t>(bytes + i + 4) << 4);
      }
    }
    const float padding = (width - dim) * kMidCode * kMidCode;  // Its codes are 0.
    // The addition covers the float error of `steps`: 2^-19 in each of at most 1024 channels.
    residuals[token] = __builtin_sqrtf(sum(residual)) + 0x1p-10f;
    header.residual_max = larger(residuals[token], header.residual_max);
    header.code_norm = larger(__builtin_sqrtf(sum(spread) - padding), header.code_norm);
  }
  for (int token = 0; token < kBlock; ++token) {
    const float units = __builtin_ceilf(residuals[token] / header.residual_max * 255.f);
    record.residuals[token] = uint8_t(smaller(units, 255.f));
  }
  Eight reach;
  for (int c = 0; c < width; c += kLanes) {
    const F bound = abs(load(record.key_min + c)) + load(record.key_step + c) * float(kLevels);
    reach += bound * bound;
  }
  // The addition covers squares that underflowed.
  header.key_norm = finite ? __builtin_sqrtf(sum(reach)) + 1e-15f : kInfinity;
}

template <class T>
void encode_values(const T* rows, int width, const Record& record) {
  const bool finite = fit_grid(rows, width, record.value_min, record.value_step);
  Eight steps_squared;
  for (int c = 0; c < width; c += kLanes) {
    const F minimum = load(record.value_min + c), step = load(record.value_step + c);
    F total = {};
    for (int token = 0; token < kBlock; token += 8) {
      U nibbles = {};
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) {
        const F x = load(rows + (token + i) * width + c);
        nibbles |= U(nearest_code((x - minimum) / step)) << (i % 4 * 8 + (i & 4));
        total += x / float(kBlock);
      }
      write(record.value_codes + nibble_byte(kBlock, c, token), nibbles);
    }
    store(record.value_mean + c, finite ? total : F{});
    steps_squared += step * step;
  }
  // An outlier row stretches the grid until most rows lie within one step of the mean.
  const float step_squared = sum(steps_squared);
  int blurred = 0;
  for (int token = 0; token < kBlock; ++token) {
    Eight distance;
    for (int c = 0; c < width; c += kLanes) {
      const F offset = load(rows + token * width + c) - load(record.value_mean + c);
      distance += offset * offset;
    }
    blurred += sum(distance) + 1e-30f < step_squared;
  }
  const bool usable = finite && blurred <= kBlock / 2;
  record.header->value_step = usable ? __builtin_sqrtf(step_squared) : kInfinity;
}

inline void encode(const Index& index, int64_t head, int64_t block) {
  const Record record = record_at(index, head, block);
  __builtin_memset(record.header, 0, record_bytes(index.width));
  with_storage(index.storage, [&](auto type) {
    using T = decltype(type);
    encode_keys(key_row<T>(index, head, block * kBlock), index.dim, index.width, record);
    encode_values(value_row<T>(index, head, block * kBlock), index.width, record);
  });
}

}  // namespace foveal::FOVEAL_TARGET
