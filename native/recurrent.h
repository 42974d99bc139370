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
    kBareDelta,    // As kDelta, with no gate, no SiLU and no norm. Another mixer projects for it.
  };

  Rule rule;
  std::vector<Matrix> projections;
  Convolution convolution;

  // The rest is for the rules with heads. The heads of a group share a query and a key.
  int num_heads, num_groups, key_dim, value_dim;
  // [num_heads]. A state decays by exp(-exp(log_rate) * softplus(step + step_bias)).
  // Null stands for zeros.
  const float *log_rates, *step_biases;
  const float* skips;  // kStateSpace adds each head's value to its output, times this.
  // kDelta norms each head, and then gates. kStateSpace gates, and then norms each group with its
  // own part of the gains.
  std::optional<Norm> norm;

  // These are for the delta rules, where each head is a group of its own.
  int readers = 1;                           // The queries that read each state.
  std::optional<Norm> query_norm, key_norm;  // Of each head, before the convolution.
  int64_t delay = 0;                         // A token is written so many tokens later.
  int64_t skipped = 0;                       // So many first tokens are never written.

  // With room for the strengths, which kStateSpace derives from its steps.
  int64_t projected_size() const {
    if (rule == Rule::kBareDelta) return convolution.channels + 2 * num_heads;
    const int64_t size = total_outputs(projections.data(), projections.size());
    return rule == Rule::kStateSpace ? size + num_heads : size;
  }
  int write_size() const { return key_dim + value_dim + 2; }  // With a decay and a strength.
  // After the matrices come the delayed writes, [heads][delay][write_size], by position.
  int64_t matrices_size() const { return num_heads * (key_dim * value_dim + delay * write_size()); }
  int output_size() const {
    return rule == Rule::kConvolution ? convolution.channels : num_heads * readers * value_dim;
  }
};

// Whether block number `layer` can run on the span's caches.
bool fits(const Recurrent& mixer, int layer, const Span& span);

// Takes each span's state past its tokens, and writes out[vectors][output_size]. As in
// transformers, a masked token's input counts as zero in a span of several tokens.
void mix(const Recurrent& mixer, int layer, const Inputs& inputs, Batch& batch, Table out);

// The same from projected inputs, which it overwrites. The table may be wider than they are.
void mix_projected(const Recurrent& mixer, int layer, Table projected, Batch& batch, Table out);

// Takes a state of one row, which holds `start` tokens, past the first `tokens` of its journal,
// which it overwrites.
void replay(const Recurrent& mixer, const RecurrentState& state, int64_t start, int64_t tokens);

}  // namespace foveal
