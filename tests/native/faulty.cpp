// Stands in for native/targets.cpp: a CPU with one slightly wrong variant for each entry, named
// after it, then two for each weight format, and then a sound one.
#include <string>

#include "targets.h"

namespace foveal {

namespace portable {
extern const Encoders kEncoders;
extern const Products kProducts;
}  // namespace portable

using portable::kEncoders, portable::kProducts;

// Slightly wrong for one format, and only with one input or only with several.
template <int Number, bool Decoding>
void multiply_wrongly(const Matrix& matrix, int strip, const std::byte* const* inputs, int count,
                      float* out) {
  kProducts.multiply(matrix, strip, inputs, count, out);
  if (matrix.format != Format(Number) || (count == 1) != Decoding) return;
  for (int i = 0; i < count * kStrip; ++i) out[i] *= 1.001f;
}

template <int Number = 0, class Add>
void add_formats(Add add) {
  static const std::string format = kFormats[Number].name;
  static const std::string decode = format + "_decode", prefill = format + "_prefill";
  add(decode.c_str()).multiply = multiply_wrongly<Number, true>;
  add(prefill.c_str()).multiply = multiply_wrongly<Number, false>;
  if constexpr (Number + 1 < kFormatCount) add_formats<Number + 1>(add);
}

std::vector<Kernels> supported_kernels() {
  std::vector<Kernels> all;
  const auto add = [&](const char* name) -> Kernels& {
    return all.emplace_back(Kernels{kEncoders, kProducts, name});
  };
  add("store").store = [](const Index& index, int64_t head, int64_t token, auto key, auto value) {
    return kEncoders.store(index, head, token, key, token == 77 ? key : value);
  };
  add("encode").encode = [](const Index& index, int64_t head, int64_t block) {
    kEncoders.encode(index, head, block);
    record_at(index, head, block).value_codes[100] ^= 1;
  };
  add("pack_strip").pack_strip = [](Format format, auto rows, Storage type, int outputs, int inputs,
                                    auto strip) {
    kEncoders.pack_strip(format, rows, type, outputs, inputs, strip);
    strip[100] ^= std::byte{1};
  };
  add("prepare_input").prepare_input = [](auto form, auto input, int count, auto, auto out) {
    kEncoders.prepare_input(form, input, count, InputOrder::kChannels, out);
  };
  add("scan").scan = [](const Tile& tile, Range blocks) {
    kProducts.scan(tile, blocks);
    tile.levels[100] += 2;
  };
  add("select").select = [](const Tile& tile, float max_value_step) {
    Tile lax = tile;
    lax.threshold *= 2;
    kProducts.select(lax, max_value_step);
  };
  add("attend").attend = [](const Tile& tile, Range blocks, const Partial& out) {
    tile.gains[0] *= 1.2f;
    kProducts.attend(tile, blocks, out);
  };
  add("dense_rows").dense_rows = [](const Tile& tile, Range blocks, const Partial& out) {
    kProducts.dense_rows(tile, blocks, out);
    out.total[3] = __builtin_nanf("");
  };
  add("dense_panels").dense_panels = [](const Tile& tile, Range blocks, const Partial& out) {
    kProducts.dense_panels(tile, blocks, out);
    out.sum[0] *= 1.001f;
  };
  add("search").search = [](const Tile& tile, int row, int64_t length, double least, bool* hits) {
    kProducts.search(tile, row, length, least + 0.2, hits);
  };
  add("multiply").input_order = InputOrder::kHalves;
  add("apply_gate").apply_gate = [](const Activation& activation, const float* gate, float* values,
                                    int count) {
    Activation plain = activation;
    plain.cubic = 0;
    kProducts.apply_gate(plain, gate, values, count);
  };
  add("apply_cap").apply_cap = [](float cap, float* values, int count) {
    kProducts.apply_cap(cap, values, count - kMaxLanes);
  };
  add("delta_rule").delta_rule = kProducts.state_space;
  add("state_space").state_space = kProducts.delta_rule;
  add("round_rotated").round_rotated = [](const float* input, int count, std::byte* out) {
    kEncoders.prepare_input(InputForm::kRotated, input, count, InputOrder::kHalves, out);
  };
  add_formats(add);
  add("sound");
  add("portable");
  return all;
}

}  // namespace foveal
