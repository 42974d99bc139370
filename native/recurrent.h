// The mixers whose state has a fixed size: a short causal convolution, and after it, in most, one
// recurrent matrix for each head.
#pragma once

#include "batch.h"

namespace foveal {

// Of each channel by itself.
struct Convolution {
  const float* weight;  // [channels][taps], the last of which takes the present token.
  const float* bias;    // May be null.
  int channels, taps;   // The channels are a multiple of kMaxLanes.
};

constexpr int kMaxTaps = 8;

struct Recurrent {
  // With what its projections give, side by side. The convolution takes what is in brackets.
  enum class Rule {
    kConvolution,  // An input gate, an output gate, [the input times its gate].
    kDelta,        // A gate, [queries, keys, values], each head's step, each head's strength.
    kStateSpace,   // A gate, [values, keys, queries], each head's step.
  };

  Rule rule;
  std::vector<Matrix> projections;
  Convolution convolution;

  // The rest is for the two rules with heads. The heads of a group share a query and a key.
  int num_heads, num_groups, key_dim, value_dim;
  // [num_heads]. A state decays by exp(-exp(log_rate) * softplus(step + step_bias)).
  const float *log_rates, *step_biases;
  const float* skips;  // kStateSpace adds each head's value to its output, times this.
  // kDelta norms each head, and then gates. kStateSpace gates, and then norms each group with its
  // own part of the gains.
  std::optional<Norm> norm;

  // With room for the strengths, which kStateSpace derives from its steps.
  int64_t projected_size() const {
    const int64_t size = total_outputs(projections.data(), projections.size());
    return rule == Rule::kStateSpace ? size + num_heads : size;
  }
  int64_t matrices_size() const { return int64_t(num_heads) * key_dim * value_dim; }
  int output_size() const {
    return rule == Rule::kConvolution ? convolution.channels : num_heads * value_dim;
  }
};

// Whether block number `layer` can run on the span's caches.
bool fits(const Recurrent& mixer, int layer, const Span& span);

// Takes each span's state past its tokens, and writes out[vectors][output_size]. As in
// transformers, a masked token's input counts as zero in a span of several tokens.
void mix(const Recurrent& mixer, int layer, const Inputs& inputs, Batch& batch, Table out);

// Takes a state of one row past the first `tokens` of its journal, which it overwrites.
void replay(const Recurrent& mixer, const RecurrentState& state, int64_t tokens);

}  // namespace foveal
