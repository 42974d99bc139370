// The tokens of one forward pass, their caches, and their hidden states.
#pragma once

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "linear.h"
#include "norm.h"
#include "ops.h"
#include "rope.h"

namespace foveal {

// What a recurrent mixer keeps of each row of a batch, laid out as in transformers' cache.
struct RecurrentState {
  float* recent;    // [rows][channels][taps]: the convolution's last inputs, the latest last.
  float* matrices;  // [rows][heads][key_dim * value_dim]
  // Null, or [tokens][the mixer's projected size]. It gets what `replay` needs of a span of one
  // row.
  float* journal;
  int64_t rows, recent_size, matrices_size;  // The sizes are of one row.
};

using WindowAndState = std::pair<const Index*, const RecurrentState*>;

// Null for a block that reads another's cache.
using LayerCache = std::variant<const Index*, const RecurrentState*, WindowAndState>;

// New tokens that share a cache: those of a sequence, or of each row of a padded batch.
struct Span {
  std::vector<LayerCache> caches;  // One for each block, with room for the new tokens.
  int64_t rows;
  int64_t start;            // The tokens that each cache holds already.
  int64_t tokens;           // In each row.
  int64_t outputs;          // How many of each row's last tokens have a wanted result.
  std::vector<Rope> ropes;  // Of the same sizes in every span.
  const float* positions;   // [rows][tokens], or null to count from `start`.
  const bool* mask;         // [rows][start + tokens], or null.
  Watch watch;              // Its stride holds every block's heads, each block with an equal share.
  // Whether it is the second stream of another span's last tokens. It then stores no keys, and sees
  // past any window. Such spans come last in a batch.
  bool is_output_stream = false;

  int64_t vectors() const { return rows * tokens; }
  const Index& index(int layer) const { return *held<Index>(layer); }

  // That part of a block's cache, or null.
  template <class Part>
  const Part* held(int layer) const {
    const LayerCache& cache = caches[layer];
    if (const auto* both = std::get_if<WindowAndState>(&cache)) return std::get<const Part*>(*both);
    const auto* part = std::get_if<const Part*>(&cache);
    return part ? *part : nullptr;
  }
};

// Floats for each vector of a batch, [vectors][size].
struct Table {
  float* data;
  int64_t size;

  float* operator[](int64_t vector) const { return data + vector * size; }
};

// Spans on their way through the blocks. A vector is one token of one row of one span, and tables
// list vectors in that order.
struct Batch {
  std::vector<Span> spans;
  float threshold;
  int64_t vectors;
  Table hidden;                  // Updated in place.
  Table positions;               // One number.
  std::vector<Table> rotations;  // For each of the spans' ropes.
  Table layer_inputs;  // Each block's own embedding of the token, side by side. It may be empty.
  size_t appended;     // The spans whose keys and values the current block has stored.
  Counts counts;
};

// Sets `inputs` to the hidden states, normalised if there is a norm.
void set_inputs(const std::optional<Norm>& norm, const Batch& batch, const Inputs& inputs);

// Adds `scale` times `branch` to `total`. If there is a norm, it first normalises `branch` in
// place.
void add_branch(const std::optional<Norm>& norm, Table branch, float scale, Table total,
                int64_t vectors);

// Leaves in the batch, and in `also`, only the vectors whose results are wanted.
void keep_wanted(Batch& batch, Table also);

}  // namespace foveal
