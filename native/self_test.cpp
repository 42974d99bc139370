#include "self_test.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "tiles.h"

namespace foveal {
namespace {

// Tolerances, as shares of a result's largest number.
constexpr float kSameBytes = 0;
constexpr float kFloatRounding = 1e-4f;
constexpr float kInt8Rounding = 1e-2f;  // Where a near tie may round to another level.

struct Result {
  const char* entry;
  float tolerance;
  std::vector<float> words;  // Floats, unless the tolerance is kSameBytes.

  bool matches(const Result& expected) const {
    if (words.size() != expected.words.size()) return false;
    if (tolerance == kSameBytes) {
      return std::memcmp(words.data(), expected.words.data(), words.size() * sizeof(float)) == 0;
    }
    float peak = 0;
    for (const float x : expected.words) peak = std::max(peak, std::abs(x));
    return std::equal(words.begin(), words.end(), expected.words.begin(),
                      [&](float a, float b) { return std::abs(a - b) <= tolerance * peak; });
  }
};

// One run through all entries, each before those that depend on it.
class Trial {
 public:
  explicit Trial(const Kernels& kernel) : kernel_(kernel) {
    // Each storage type, each compiled width, and each size of a group of rows.
    try_index(Storage::kFloat16, 64, 5);
    try_index(Storage::kBFloat16, 128, 4);
    try_index(Storage::kFloat32, 24, 1);
    try_index(Storage::kFloat16, 64, 19);  // Enough rows to unpack the codes for.
    for (int format = 0; format < kFormatCount; ++format) try_format(Format(format));
    try_activations();
    try_recurrence("delta_rule", kernel.delta_rule);
    try_recurrence("state_space", kernel.state_space);
  }

  std::vector<Result> results;

 private:
  static constexpr int kTokens = kBlock + 13;

  uint32_t next_bits() { return seed_ = seed_ * 1664525 + 1013904223; }

  // From -size to size, and the same on every platform.
  std::vector<float> random(int count, float size = 1) {
    std::vector<float> numbers(count);
    for (float& x : numbers) x = float(int32_t(next_bits())) * 0x1p-31f * size;
    return numbers;
  }

  template <class T>
  void note(const char* entry, float tolerance, const T* data, size_t count) {
    std::vector<float> words(count * sizeof(T) / sizeof(float) + 1);
    std::memcpy(words.data(), data, count * sizeof(T));
    results.push_back({entry, tolerance, std::move(words)});
  }

  static std::byte* zeroed(Workspace& memory, size_t bytes) {
    return static_cast<std::byte*>(std::memset(memory.reserve(bytes), 0, bytes));
  }

  void try_index(Storage storage, int dim, int group) {
    const int width = (dim + kWidthUnit - 1) / kWidthUnit * kWidthUnit;
    const size_t page = 2 * kBlock * width * element_bytes(storage);
    Workspace memory;
    auto* rows = reinterpret_cast<uint8_t*>(zeroed(memory, 2 * page + record_bytes(width)));
    uint8_t* const pages[] = {rows, rows + page};
    uint8_t* const codes[] = {rows + 2 * page};
    const Index index{pages, codes, storage, 1, 1, dim, width};
    const std::vector<float> numbers = random((kTokens + 1) * dim);
    bool fits = true;
    for (int token = 0; token < kTokens; ++token) {
      fits &= kernel_.store(index, 0, token, &numbers[token * dim], &numbers[(token + 1) * dim]);
    }
    note("store", kSameBytes, &fits, 1);
    note("store", kSameBytes, rows, 2 * page);
    kernel_.encode(index, 0, 0);
    note("encode", kSameBytes, codes[0], record_bytes(width));
    try_queries(index, group);
  }

  void try_queries(const Index& index, int group) {
    const std::vector<KeySet> visible = visible_sets({index, kTokens, nullptr});
    Tile tile{};
    tile.index = &index;
    tile.first = kTokens - 1;
    tile.positions = 1;
    tile.group = group;
    tile.visible = visible.data();
    tile.threshold = 0.1f;
    Partial out;
    const auto carve = [&](Carver carver) {
      allocate(tile, 1, carver);
      out = {carver.take<float>(group),
             carver.take<float>(group),
             carver.take<float>(group * index.width),
             carver.take<int64_t>(1),
             carver.take<float>(scratch_floats(group, index.width)),
             nullptr};
      return carver.used();
    };
    Workspace memory;
    const size_t bytes = carve({});
    carve({memory.reserve(bytes), bytes});
    std::vector<float> queries = random(group * index.dim, 8 / std::sqrt(float(index.dim)));
    load_queries(tile, {queries.data(), group, 1, 0, index.dim, 0}, 0, 1.f);

    kernel_.scan(tile, {0, 1});
    std::vector<float> estimates(group * kBlock);
    for (int i = 0; i < group * kBlock; ++i)
      estimates[i] = estimate_of(tile, i / kBlock, i % kBlock);
    note("scan", kFloatRounding, estimates.data(), estimates.size());
    const Summaries& s = tile.summaries;
    for (const float* summary : {s.top, s.mass, s.slope, s.floor}) {
      note("scan", kInt8Rounding, summary, group);
    }
    bool hits[kTokens] = {};
    kernel_.search(tile, 0, kTokens, 1.0, hits);
    note("search", kSameBytes, hits, kTokens);
    kernel_.select(tile, 1e9f);
    note("select", kSameBytes, tile.picks->tokens, tile.picks->count);
    note("select", kFloatRounding, tile.picks->scores, tile.picks->count);

    const auto note_softmax = [&](const char* entry, float tolerance) {
      note(entry, kFloatRounding, out.max, group);
      note(entry, kFloatRounding, out.sum, group);
      note(entry, tolerance, out.total, group * index.width);
    };
    kernel_.attend(tile, {0, 1}, out);
    note_softmax("attend", kInt8Rounding);
    kernel_.dense_rows(tile, {1, 2}, out);
    note_softmax("dense_rows", kFloatRounding);
    kernel_.dense_panels(tile, {1, 2}, out);
    note_softmax("dense_panels", kFloatRounding);
  }

  // A random strip of floats or blocks. Bits 6 and 5 of every byte are 0 and 1, so whichever
  // bytes make up a float, it is finite and normal.
  void fill_strip(Format format, int inputs, std::byte* strip) {
    for (int64_t i = 0; i < strip_bytes(format, inputs); i += sizeof seed_) {
      const uint32_t bits = next_bits();
      const uint32_t word = ((bits ^ bits >> 16) & 0xBFBFBFBF) | 0x20202020;
      std::memcpy(strip + i, &word, sizeof word);
    }
  }

  // Kernels round rot8's inputs differently, but none changes these: rotated, they are small whole
  // numbers, and a lone 127 that sets each scale to 1.
  std::vector<float> rotating_to_levels(int count) {
    std::vector<float> x = random(count, 13);
    for (int i = 0; i < count; ++i) x[i] = float(int(x[i]));
    for (int i = 0; i < count; i += kGroup) {
      const int peak = i + next_bits() / 1024 % kGroup;
      x[peak] = 127, x[peak ^ 1] = 0;
    }
    for (int distance = 1; distance < kRotated; distance *= 2) {
      for (int i = 0; i < count; ++i) {
        if (!(i & distance))
          x[i + distance] = std::exchange(x[i], x[i] + x[i + distance]) - x[i + distance];
      }
    }
    for (int i = 0; i < count; ++i) x[i] /= kRotationSigns >> i % kRotated & 1 ? -8 : 8;
    return x;
  }

  void try_format(Format format) {
    const FormatInfo& info = info_of(format);
    const bool has_blocks = info.input_form == InputForm::kBlocks;
    const bool is_rotated = format == Format::kRot8;
    const bool is_rounded = is_rotated || format == Format::kInt8;
    const int inputs = has_blocks   ? info.block_channels
                       : is_rotated ? 3 * kRotated
                                    : 2 * kGroup + 8;
    Workspace strip_memory, input_memory;
    std::byte* strip = zeroed(strip_memory, strip_bytes(format, inputs));
    if (is_rounded) {
      kernel_.pack_strip(format, random(kStrip * inputs).data(), Storage::kFloat32, kStrip, inputs,
                         strip);
      note("pack_strip", kSameBytes, strip, strip_bytes(format, inputs));
    } else {
      fill_strip(format, inputs, strip);
    }

    const int most = is_rotated ? 41 : 7;  // More than any product takes at once.
    const std::vector<float> bias = random(kStrip);
    std::vector<float> x = is_rotated ? rotating_to_levels(most * inputs) : random(most * inputs);
    for (size_t i = 21; has_blocks && i < x.size(); i += 53) x[i] *= 20;  // Outliers.
    const int64_t stride = input_bytes(info.input_form, inputs);
    std::byte* prepared = zeroed(input_memory, most * stride);
    for (const InputOrder order : {InputOrder::kChannels, InputOrder::kHalves}) {
      for (int i = 0; i < 7; ++i) {
        kernel_.prepare_input(info.input_form, &x[i * inputs], inputs, order,
                              prepared + i * stride);
      }
      note("prepare_input", kSameBytes, prepared, most * stride);
    }
    std::vector<const std::byte*> rows;
    for (int i = 0; i < most; ++i) {
      kernel_.prepare(info.input_form, &x[i * inputs], inputs, prepared + i * stride);
      rows.push_back(prepared + i * stride);
    }

    // A bias would hide a fault in the products of small weights.
    const Matrix matrix{strip, is_rounded ? bias.data() : nullptr, kStrip, inputs, format};
    std::vector<float> out(most * kStrip);
    for (int count = 1; count <= most; count += has_blocks ? most - 1 : count < 8 ? 1 : most - 8) {
      kernel_.multiply(matrix, 0, rows.data(), count, out.data());
      note("multiply", kFloatRounding, out.data(), count * kStrip);
    }
  }

  void try_activations() {
    std::vector<float> values = random(kStrip, 8);
    kernel_.apply_gate({1.5f, 0.1f, 4, 1}, random(kStrip, 8).data(), values.data(), kStrip);
    note("apply_gate", kFloatRounding, values.data(), kStrip);
    kernel_.apply_cap(5, values.data(), kStrip);
    note("apply_cap", kFloatRounding, values.data(), kStrip);
  }

  void try_recurrence(const char* entry, void (*run)(const Recurrence&)) {
    constexpr int kKeys = 32, kValues = 80, kSteps = 2;
    std::vector<float> state = random(kKeys * kValues), out(kSteps * kValues);
    const std::vector<float> numbers = random((kSteps + 1) * kValues);
    const float* x = numbers.data();
    run({state.data(), kKeys, kValues, x, x + 1, x + 2, x + 3, x + 4, kValues, kSteps, out.data(),
         kValues});
    note(entry, kFloatRounding, out.data(), out.size());
    note(entry, kFloatRounding, state.data(), state.size());
  }

  const Kernels& kernel_;
  uint32_t seed_ = 1;
};

}  // namespace

const char* first_fault(const Kernels& candidate, const Kernels& reference) {
  const Trial ours(candidate), expected(reference);
  for (size_t i = 0; i < ours.results.size(); ++i) {
    if (!ours.results[i].matches(expected.results[i])) return ours.results[i].entry;
  }
  return nullptr;
}

}  // namespace foveal
