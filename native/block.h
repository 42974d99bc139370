// A decoder block: a mixer across tokens and then a feed-forward, each added to the hidden states.
// Nothing here knows a model's family; foveal/models/families/ fills these in.
#pragma once

#include "feed_forward.h"
#include "recalling.h"

namespace foveal {

// Adds norm(output(activation(gate(hidden), the block's own embedding of the token))).
struct LayerInput {
  Matrix gate, output;
  Activation activation;
  Norm norm;
};

using Mixer = std::variant<SelfAttention, Recurrent, Recalling>;

struct Block {
  std::optional<Norm> input_norm;
  Mixer mixer;
  Matrix output;  // From what the mixer writes.
  std::optional<Norm> mixer_output_norm;
  std::vector<FeedForward> feed_forward;  // Its parts read the same states, and are summed.
  std::optional<Norm> feed_forward_output_norm;
  float residual_scale;  // Multiplies what the mixer and the feed-forward add.
  std::optional<LayerInput> layer_input;
  const float* output_scale;  // Null, or one number that multiplies the hidden states at the end.

  bool writes_cache() const {
    const auto* attention = std::get_if<SelfAttention>(&mixer);
    return !attention || !attention->source;
  }
};

// Runs the block on each span's cache number `layer`. With `only_wanted`, it caches every token,
// but computes only the wanted outputs, and leaves only those in the batch.
//
// If a cache's storage type overflows, it returns false with `hidden` unchanged. The span is then
// number `batch.appended`: widen its cache, and call again.
//
// `observed` is as in attention's `Extras`. Every output must then be wanted.
bool run_block(const Block& block, int layer, bool only_wanted, Batch& batch, float* observed);

}  // namespace foveal
