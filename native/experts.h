// Gated feed-forward blocks. A dense one is a mixture with a single expert.
#pragma once

#include <functional>

#include "linear.h"
#include "row_files.h"

namespace foveal {

// down(activation(gate(x), up(x)))
struct Expert {
  Matrix gate, up, down;
  Activation activation = {};
};

// All have the shapes and formats of the first. Kernels reach them only through this table, so each
// may live anywhere.
using Experts = std::vector<Expert>;

// Each input's experts and their weights, both [inputs][top_k].
struct Routes {
  const int64_t* experts;
  const float* weights;
  int top_k;
};

// Adds the weighted outputs of each input's experts to out, [inputs][outputs].
void add_experts(const Experts& experts, const Inputs& inputs, const Routes& routes, float* out);

// A call of add_experts in parts, for experts that are not all in memory at once. The table
// gives only their shapes and formats.
class Mixture {
 public:
  // Experts by number, and the address of each one's gate, up and down matrices, side by side.
  using Wave = std::vector<std::pair<int, uintptr_t>>;

  Mixture(const Experts& shapes, const Inputs& inputs, const Routes& routes, float* out)
      : experts_(shapes), inputs_(inputs), routes_(routes), out_(out) {}

  int64_t tokens() const { return inputs_.size(); }

  // How many tokens chose each expert.
  std::vector<int64_t> demand() const;

  // The waves must list the chosen experts in rising order. Then the sums are the same to the bit.
  void add(const Wave& wave);

 private:
  Experts experts_;
  const Inputs& inputs_;
  Routes routes_;
  float* out_;
};

// Brings a mixture's experts into memory, and adds them. It may throw.
using Supplier = std::function<void(Mixture*)>;

// Reads `bytes` from each offset to the address beside it, or throws a RowsError.
void read_experts(const RowFile& file, const std::vector<std::pair<int64_t, uintptr_t>>& spans,
                  int64_t bytes, int threads);

}  // namespace foveal
