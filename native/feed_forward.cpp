#include "feed_forward.h"

#include <algorithm>
#include <cmath>

namespace foveal {
namespace {

constexpr float kSigmoidSumEpsilon = 1e-6f;

// `logits` is [2][experts], of which the first half is given. It overwrites both.
void route(const Router& router, float* logits, float scale, int64_t* experts, float* weights) {
  const int count = router.matrix.outputs;
  float* ranks = logits + count;
  for (int e = 0; e < count; ++e) {
    logits[e] *= router.logit_scale;
    if (router.is_sigmoid) logits[e] = 1 / (1 + std::exp(-logits[e]));
    ranks[e] = router.choice_biases ? logits[e] + router.choice_biases[e] : logits[e];
  }
  const float top = *std::max_element(logits, logits + count);
  const auto score = [&](int64_t e) {
    return router.is_sigmoid ? logits[e] : std::exp(logits[e] - top);
  };
  float total = 0;
  for (int k = 0; k < router.top_k; ++k) {
    experts[k] = std::max_element(ranks, ranks + count) - ranks;
    ranks[experts[k]] = -INFINITY;
    total += weights[k] = score(experts[k]);
  }
  if (router.is_sigmoid) {
    total = router.renormalises ? total + kSigmoidSumEpsilon : 1;
  } else if (!router.renormalises) {
    total = 0;
    for (int e = 0; e < count; ++e) total += score(e);
  }
  for (int k = 0; k < router.top_k; ++k) {
    weights[k] *= scale * router.scale / total;
    if (router.expert_scales) weights[k] *= router.expert_scales[experts[k]];
  }
}

void route_all(const Router& router, const Inputs& normed, const Batch& batch, float scale,
               int64_t* experts, float* weights) {
  static thread_local Workspace memory, own_memory;
  const Table logits{memory.floats(batch.vectors * 2 * router.matrix.outputs),
                     2 * router.matrix.outputs};
  std::optional<Inputs> own;
  if (router.norm)
    set_inputs(router.norm, batch,
               own.emplace(std::vector{router.matrix}, batch.vectors, own_memory));
  project(&router.matrix, 1, own ? *own : normed, logits.data, logits.size);
  for_each_vector(batch.vectors, [&](int64_t i, int) {
    route(router, logits[i], scale, experts + i * router.top_k, weights + i * router.top_k);
  });
}

// Adds `scale` times a part's result, without its output norm, to `out`. That may be the hidden
// states themselves.
void add_part(const FeedForward& part, float scale, const Batch& batch, float* out) {
  static thread_local Workspace memory;
  std::vector<Matrix> readers{part.experts[0].gate, part.experts[0].up};
  if (part.router && !part.router->norm) readers.push_back(part.router->matrix);
  const Inputs normed(readers, batch.vectors, memory);
  set_inputs(part.input_norm, batch, normed);

  const int top_k = part.router ? part.router->top_k : 1;
  std::vector<int64_t> experts(batch.vectors * top_k, 0);
  std::vector<float> weights(batch.vectors * top_k, scale);
  if (part.router) route_all(*part.router, normed, batch, scale, experts.data(), weights.data());
  const Routes routes{experts.data(), weights.data(), top_k};
  if (part.supply) {
    Mixture mixture(part.experts, normed, routes, out);
    part.supply(&mixture);
  } else {
    add_experts(part.experts, normed, routes, out);
  }
}

Table zeros_like_hidden(const Batch& batch, Workspace& memory) {
  const Table table{memory.floats(batch.vectors * batch.hidden.size), batch.hidden.size};
  std::fill(table.data, table[batch.vectors], 0.f);
  return table;
}

}  // namespace

void add_feed_forward(const std::vector<FeedForward>& parts, const std::optional<Norm>& output_norm,
                      float scale, Batch& batch) {
  if (parts.size() == 1 && !parts[0].output_norm && !output_norm) {
    return add_part(parts[0], scale, batch, batch.hidden.data);
  }
  static thread_local Workspace total_memory, part_memory;
  const Table total = zeros_like_hidden(batch, total_memory);
  for (const FeedForward& part : parts) {
    const Table result = part.output_norm ? zeros_like_hidden(batch, part_memory) : total;
    add_part(part, 1, batch, result.data);
    if (part.output_norm) add_branch(part.output_norm, result, 1, total, batch.vectors);
  }
  add_branch(output_norm, total, scale, batch.hidden, batch.vectors);
}

}  // namespace foveal
