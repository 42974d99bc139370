// Gated feed-forward blocks. A dense one is a mixture with a single expert.
#pragma once

#include "linear.h"

namespace foveal {

// down(silu(gate(x)) * up(x))
struct Expert {
  Matrix gate, up, down;
};

// All of one shape and kind. Kernels reach them only through this table, so each may live anywhere.
using Experts = std::vector<Expert>;

// Each input's experts and their weights, both [inputs][top_k].
struct Routes {
  const int64_t* experts;
  const float* weights;
  int top_k;
};

// Adds the weighted outputs of each input's experts to out, [inputs][outputs].
void add_experts(const Experts& experts, const Inputs& inputs, const Routes& routes, float* out);

}  // namespace foveal
