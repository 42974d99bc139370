#include "block.h"

#include <algorithm>

namespace foveal {
namespace {

// Adds `scale` times the product of the matrix and `input`, after any norm, to the hidden states.
void add_product(const Matrix& matrix, Table input, const std::optional<Norm>& norm, float scale,
                 Batch& batch) {
  static thread_local Workspace input_memory, branch_memory;
  const Inputs inputs({matrix}, batch.vectors, input_memory);
  inputs.set_all(input.data);
  if (norm) {
    const Table branch{branch_memory.floats(batch.vectors * matrix.outputs), matrix.outputs};
    project(&matrix, 1, inputs, branch.data, branch.size);
    return add_branch(norm, branch, scale, batch.hidden, batch.vectors);
  }
  multiply_all(matrix, inputs, batch.hidden.data,
               [=](int64_t, float* __restrict hidden, const float* results, int count) {
                 for (int k = 0; k < count; ++k) hidden[k] += scale * results[k];
               });
}

const std::vector<Matrix>& projections_of(const Mixer& mixer) {
  if (const auto* own = std::get_if<Recalling>(&mixer)) return own->attention.projections;
  if (const auto* own = std::get_if<Recurrent>(&mixer)) return own->projections;
  return std::get<SelfAttention>(mixer).projections;
}

bool add_mixer(const Block& block, int layer, bool only_wanted, Batch& batch, float* observed) {
  static thread_local Workspace input_memory, mixed_memory;
  const Inputs normed(projections_of(block.mixer), batch.vectors, input_memory);
  set_inputs(block.input_norm, batch, normed);
  const Table mixed{mixed_memory.floats(batch.vectors * block.output.inputs), block.output.inputs};
  if (const auto* attention = std::get_if<SelfAttention>(&block.mixer)) {
    if (!mix(*attention, layer, normed, only_wanted, batch, mixed, {observed})) return false;
  } else if (const auto* recalling = std::get_if<Recalling>(&block.mixer)) {
    if (!mix(*recalling, layer, normed, only_wanted, batch, mixed)) return false;
  } else {
    mix(std::get<Recurrent>(block.mixer), layer, normed, batch, mixed);
  }
  if (only_wanted) keep_wanted(batch, mixed);
  if (batch.vectors > 0) {
    add_product(block.output, mixed, block.mixer_output_norm, block.residual_scale, batch);
  }
  return true;
}

void add_layer_input(const LayerInput& part, int layer, Batch& batch) {
  static thread_local Workspace input_memory, gated_memory;
  const int size = part.gate.outputs;
  const Inputs inputs({part.gate}, batch.vectors, input_memory);
  inputs.set_all(batch.hidden.data);
  const Table gated{gated_memory.floats(batch.vectors * size), size};
  multiply_all(
      part.gate, inputs, gated.data, [&](int64_t i, float* place, const float* results, int count) {
        float values[kStrip] = {};
        std::copy_n(batch.layer_inputs[i] + layer * size + (place - gated[i]), count, values);
        kernels().apply_gate(part.activation, results, values, kStrip);
        std::copy_n(values, count, place);
      });
  add_product(part.output, gated, part.norm, 1, batch);
}

}  // namespace

bool run_block(const Block& block, int layer, bool only_wanted, Batch& batch, float* observed) {
  if (!add_mixer(block, layer, only_wanted, batch, observed)) return false;
  if (batch.vectors == 0) return true;
  add_feed_forward(block.feed_forward, block.feed_forward_output_norm, block.residual_scale, batch);
  if (block.layer_input) add_layer_input(*block.layer_input, layer, batch);
  if (block.output_scale) {
    const float scale = *block.output_scale;
    std::for_each(batch.hidden.data, batch.hidden[batch.vectors], [=](float& x) { x *= scale; });
  }
  return true;
}

}  // namespace foveal
