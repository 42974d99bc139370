// What each instruction set's kernels offer to the schedulers, and the work they are handed.
#pragma once

#include <cstdint>

#include "layout.h"
#include "weights.h"

namespace foveal {

constexpr int kMaxLanes = 16;     // The floats in any target's vector divide this.
constexpr int kPanelVectors = 3;  // Of query rows, which the dense matrix kernel takes at once.
constexpr int kMaxPanelRows = kPanelVectors * kMaxLanes;

// A half-open range.
struct Range {
  int64_t begin, end;
};

// What a scan learns about each block, per query row: each is [rows][stride].
// Scores are in base 2. A key's true score is within slope * residual + floor of its estimate.
struct Summaries {
  float* top;   // The highest estimate among the keys that are still coded.
  float* mass;  // Their sum of 2^(estimate - top).
  float *slope, *floor;
  float* share;  // After selection: 2^(top - the row's maximum).
  int64_t stride;
};

// The keys that one position's group of heads attends exactly.
struct Picks {
  uint32_t* tokens;
  uint32_t* places;  // Their rows in the index's pages: `tokens` itself, unless it has a pager.
  float* scores;     // [group][stride]
  int64_t count, stride;
};

// For an index with a pager: brings the tokens' rows into its pages, and writes their places.
void fetch_rows(const Index&, int64_t head, const uint32_t* tokens, int64_t count,
                uint32_t* places);

constexpr float kLog2E = 1.44269504f;

// What a layer adds to plain causal attention.
struct ScoreRules {
  int64_t window = 0;  // A position sees only so many keys, its own included; 0 for all.
  float softcap = 0;   // Scores become softcap * tanh(score / softcap), unless it is 0.
  // Null, or one more logit for each query head, which takes weight and has no value.
  const float* sinks = nullptr;
};

// Neighbouring positions of one KV head. They share loads, never picks.
// Row position * group + g is head g of the group at that position.
struct Tile {
  const Index* index;
  int64_t head;
  int64_t first;  // The first position; each sees the keys up to its own.
  int positions, group;
  int first_in_group;     // Of the KV head's query heads, where a dense tile has only some.
  ScoreRules rules;       // The cap is in base 2, and the sinks start at the tile's own.
  const KeySet* visible;  // [blocks]
  float* queries;         // [rows][width], scaled so that scores are in base 2.
  float* query_norms;     // [rows]

  // The rest serves attention through codes, where all positions lie in one block.
  float threshold;
  float* estimates;  // [blocks][rows][kBlock]; -inf once a key is picked.
  Summaries summaries;
  Picks* picks;    // [positions]
  float* maxima;   // [rows], after selection.
  float* cutoffs;  // [rows]: a block with no more mass than this is seen as its mean.
  float* gains;    // [rows]: scales the other blocks' offsets from their means.
};

// Softmax over a part of the keys: the output is total / sum, and weights are 2^(score - max).
struct Partial {
  float *max, *sum;       // [rows]
  float* total;           // [rows][width]
  int64_t* value_blocks;  // How many blocks' value codes `attend` read.
  float* scratch;         // scratch_floats() of them.
};

// Enough for either dense kernel, since one falls back on the other, and for `attend`.
static inline int64_t scratch_floats(int rows, int width) {
  const int64_t padded = (rows + kMaxPanelRows - 1) / kMaxPanelRows * kMaxPanelRows;
  return 2 * kBlock * width + (2 * width + 2 * kBlock + kMaxLanes) * padded;
}

// Turns a gate g into min(g, limit) * sigmoid(slope * g + cubic * g^3), which multiplies a value
// that is clamped to the limit and shifted. SiLU, tanh GELU and gpt-oss's GLU all take this form.
struct Activation {
  float slope = 1, cubic = 0;
  float limit = __builtin_inff(), shift = 0;
  bool is_sigmoid = false;  // Leaves out the factor g.
};

// One head's way through some tokens. At each, its state decays, gains an outer product of a key
// and a value, and is read with a query. The arrays are `stride` floats from token to token.
struct Recurrence {
  float* state;
  int key_dim, value_dim;  // Multiples of kMaxLanes.
  const float *queries, *keys, *values;
  const float *decays, *strengths;  // One of each for a token.
  int64_t stride, tokens;
  float* out;  // [tokens][out_stride]
  int64_t out_stride;
};

// What writes the layouts of layout.h and weights.h. Of finite numbers, every instruction set
// writes the same bytes.
struct Encoders {
  // Stores one token's key and value. Returns false if a finite number overflowed.
  bool (*store)(const Index&, int64_t head, int64_t token, const float* key, const float* value);
  // Writes the record of a finished block from its stored rows.
  void (*encode)(const Index&, int64_t head, int64_t block);

  // Rounds at most kStrip contiguous rows of weights to int8 or rot8.
  void (*pack_strip)(Format, const void* rows, Storage, int outputs, int inputs, std::byte* strip);
  // Puts `count` channels in the form that a matrix multiplies, padded to whole groups.
  void (*prepare_input)(InputForm, const float* input, int count, InputOrder, std::byte* prepared);
};

// What computes with those layouts.
struct Products {
  // The three steps of attention through codes. Blocks may be split between threads.
  void (*scan)(const Tile&, Range blocks);
  void (*select)(const Tile&, int position, float max_value_step);
  void (*attend)(const Tile&, Range blocks, const Partial&);

  // Exact attention: row by row for a few queries, and as matrix products for many.
  void (*dense_rows)(const Tile&, Range blocks, const Partial&);
  void (*dense_panels)(const Tile&, Range blocks, const Partial&);

  // After a scan, sets hits[token] for each visible key whose score in `row` reaches min_score.
  void (*search)(const Tile&, int row, int64_t length, double min_score, bool* hits);

  // Writes out[count][kStrip] for one strip and at least one prepared input.
  void (*multiply)(const Matrix&, int strip, const std::byte* const* inputs, int count, float* out);
  // These two take a multiple of kMaxLanes.
  void (*apply_gate)(const Activation&, const float* gate, float* values, int count);
  void (*apply_cap)(float cap, float* values, int count);  // x becomes cap * tanh(x / cap).

  // The state is [key_dim][value_dim], and learns only what it does not predict of the value.
  void (*delta_rule)(const Recurrence&);
  void (*state_space)(const Recurrence&);  // The state is [value_dim][key_dim].

  InputOrder input_order;  // In which `multiply` reads an InputGroup.
  // Writes RotatedInputs. It is null without a dot product, where `prepare_input` serves rot8.
  void (*round_rotated)(const float* input, int count, std::byte* prepared);
};

struct Kernels : Encoders, Products {
  const char* name;

  // As `prepare_input`, in the way that this `multiply` wants.
  void prepare(InputForm form, const float* input, int count, std::byte* prepared) const {
    if (form == InputForm::kRotated && round_rotated) return round_rotated(input, count, prepared);
    prepare_input(form, input, count, input_order, prepared);
  }
};

}  // namespace foveal
