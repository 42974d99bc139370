// The part of a block that takes each token by itself: a gated MLP, or a mixture of them.
#pragma once

#include "batch.h"
#include "experts.h"

namespace foveal {

// Scores the experts by a softmax of its logits, or by a sigmoid of each, and takes the top_k.
struct Router {
  Matrix matrix;
  int top_k;
  bool is_sigmoid;
  bool renormalises;           // Whether the chosen scores are divided by their sum.
  float scale;                 // Multiplies them after that,
  const float* expert_scales;  // and so do these, unless null.
  const float* choice_biases;  // Null, or added to sigmoid scores, for the choice alone.
  // For a router that reads the hidden states through a norm of its own.
  std::optional<Norm> norm;
  float logit_scale;
};

struct FeedForward {
  std::optional<Norm> input_norm;
  Experts experts;  // Without a router there is one.
  std::optional<Router> router;
  Supplier supply;  // Empty if the experts are all in memory.
  std::optional<Norm> output_norm;
};

// Adds `scale` times the sum of the parts' results to the hidden states, after any `output_norm`.
void add_feed_forward(const std::vector<FeedForward>& parts, const std::optional<Norm>& output_norm,
                      float scale, Batch& batch);

}  // namespace foveal
