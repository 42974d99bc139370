// The mixer that attends to earlier tokens: to all through an index, or to a sliding window.
#pragma once

#include "batch.h"

namespace foveal {

struct SelfAttention {
  // Side by side, they give the queries, the keys and the values. Without values, the keys serve,
  // from before their norm and RoPE. A block that reads another's cache has only queries.
  std::vector<Matrix> projections;
  int num_heads, num_kv_heads, head_dim;
  bool is_gated;  // Whether each query is followed by a gate, whose sigmoid scales the result.
  // Before RoPE. Each takes one head at a time, or all at once.
  std::optional<Norm> query_norm, key_norm, value_norm;
  // Null, or [2][query_size]: they then map the queries of the first and of the output stream.
  const float *query_gains, *query_biases;
  std::optional<int> rope;  // Which of a span's.
  // Queries grow by the factor 1 + growth * ln(1 + floor(position / growth_period)).
  float growth, growth_period;
  float scale;
  ScoreRules rules;
  int64_t first_tokens;       // They stay in view beside a window.
  std::optional<int> source;  // The earlier block whose cache it reads, in place of its own.

  int query_size() const { return num_heads * head_dim; }
  int key_size() const { return num_kv_heads * head_dim; }
};

// What `mix` writes besides its result, wherever there is data.
struct Extras {
  float* observed;    // The queries and then attention's output: [2][vectors][query_size].
  Table unrotated{};  // The queries, keys and values before RoPE, at the start of each vector.
  Table log_sums{};   // Of each head's softmax.
};

// Whether block number `layer` can run on the span's caches.
bool fits(const SelfAttention& mixer, int layer, const Span& span);

// Stores the keys and values, and writes out[vectors][query_size]; with `only_wanted`, just where
// a result is wanted. Returns false if a cache's storage type overflows.
bool mix(const SelfAttention& mixer, int layer, const Inputs& inputs, bool only_wanted,
         Batch& batch, Table out, const Extras& extras);

}  // namespace foveal
