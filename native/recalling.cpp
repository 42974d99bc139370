#include "recalling.h"

#include <algorithm>
#include <cmath>

namespace foveal {
namespace {

constexpr float kLengthEpsilon = 1e-6f;  // Added to the squared length of the gates' input.

void compute_gates(const Recalling& mixer, const Batch& batch, Table gates) {
  static thread_local Workspace input_memory, scratch_memory;
  const int size = int(batch.hidden.size);
  const Inputs inputs({mixer.gates}, batch.vectors, input_memory);
  const Table scratch{scratch_memory.floats(int64_t(thread_count()) * size), size};
  const Norm unit{nullptr, size, kLengthEpsilon / size, 1 / std::sqrt(float(size))};
  for_each_vector(batch.vectors, [&](int64_t i, int worker) {
    float* x = scratch[worker];
    std::copy_n(batch.hidden[i], size, x);
    if (mixer.input_norm) rms_norm(*mixer.input_norm, x, x);
    for (int c = 0; c < size; ++c) x[c] -= mixer.centre[c];
    rms_norm(unit, x, x);
    inputs.set(i, x);
  });
  project(&mixer.gates, 1, inputs, gates.data, gates.size);
}

void blend(const Recalling& mixer, const float* gates, const float* log_sums, const float* recalled,
           float* out) {
  for (int head = 0, c = 0; head < mixer.attention.num_heads; ++head) {
    const float share = 1 / (1 + std::exp(mixer.slopes[head] * log_sums[head] - gates[head]));
    const float gain = mixer.gains[head];
    for (const int end = c + mixer.attention.head_dim; c < end; ++c) {
      out[c] += share * (mixer.biases[c] + gain * recalled[c] - out[c]);
    }
  }
}

}  // namespace

bool fits(const Recalling& mixer, int layer, const Span& span) {
  return fits(mixer.attention, layer, span) && fits(mixer.memory, layer, span);
}

bool mix(const Recalling& mixer, int layer, const Inputs& inputs, bool only_wanted, Batch& batch,
         Table out) {
  static thread_local Workspace projected_memory, sums_memory, recalled_memory;
  const Recurrent& memory = mixer.memory;
  // Each vector has what the memory reads, and then the heads' gates.
  const int64_t heads = mixer.attention.num_heads, size = memory.projected_size() + heads;
  const Table projected{projected_memory.floats(batch.vectors * size), size};
  const Table log_sums{sums_memory.floats(batch.vectors * heads), heads};
  const Table recalled{recalled_memory.floats(batch.vectors * out.size), out.size};
  if (!mix(mixer.attention, layer, inputs, only_wanted, batch, out, {nullptr, projected, log_sums}))
    return false;
  compute_gates(mixer, batch, {projected.data + memory.convolution.channels, size});
  mix_projected(memory, layer, projected, batch, recalled);

  int64_t first = 0;
  for (const Span& span : batch.spans) {
    const int64_t unwanted = only_wanted ? span.tokens - span.outputs : 0;
    const int64_t skipped = std::max(unwanted, memory.delay + memory.skipped - span.start);
    for_each_vector(span.vectors(), [&](int64_t i, int) {
      if (i % span.tokens < skipped) return;
      i += first;
      blend(mixer, projected[i] + size - heads, log_sums[i], recalled[i], out[i]);
    });
    first += span.vectors();
  }
  return true;
}

}  // namespace foveal
