// What each instruction set's kernels offer to the schedulers, and the work they are handed.
#pragma once

#include <cstdint>

#include "layout.h"
#include "weights.h"

namespace foveal {

constexpr int kMaxLanes = 16;     // The floats in any target's vector divide this.
constexpr int kPanelVectors = 3;  // Of query rows, which the dense matrix kernel takes at once.
constexpr int kMaxPanelRows = kPanelVectors * kMaxLanes;

// The most rows of a tile that attends through codes, unless it has a single position.
constexpr int kCodedRows = 48;
constexpr int kSpanBlocks = 16;  // The most that `attend` takes.

// A half-open range.
struct Range {
  int64_t begin, end;
};

// A key's score is estimated as offset + unit * (level - kMidLevel), with a 16-bit level.
constexpr int kMidLevel = 1 << 15;
constexpr int kPickedLevel = 0;  // Replaces the level of a key once it is picked.

// What a scan learns about each block, per query row: each is [blocks][stride].
// Scores are in base 2. A key's true score is within slope * residual + floor of its estimate.
struct Summaries {
  float *unit, *offset;
  float *slope, *floor;
  uint32_t* top_level;  // In both halves: the highest level among the keys that are still coded.
  float* top;           // Its estimate.
  float* mass;          // The sum of those keys' integer weights, which kernels/levels.h defines.
  float* weight;        // After selection: their sum of 2^(estimate - the row's maximum).
  int stride;           // The rows, padded to whole vectors.
};

// The keys that one position's group of heads attends exactly.
struct Picks {
  uint32_t* tokens;
  uint32_t* places;  // Their rows in the index's pages: `tokens` itself, unless it has a pager.
  float* scores;     // [group][stride], followed by the next position's.
  int64_t count, scored, stride;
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

// The key with the highest score among some.
struct Peak {
  float score = -__builtin_inff();
  uint32_t token = 0;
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
  Range watched;          // The keys among which a Partial finds its peaks.

  // The rest serves attention through codes, where all positions lie in one block.
  float threshold;   // With 0, a scan only estimates: it finds no top and no mass.
  uint16_t* levels;  // [blocks][rows][kBlock]
  Summaries summaries;
  uint32_t* bars;  // [2][rows]: what one block's levels are compared with.
  Picks* picks;    // [positions]

  // Selection writes these, for rows that are padded to whole vectors.
  float *pick_tops,
      *pick_masses;     // [rows]: the highest exact score, and the sum of 2^(score - it).
  float* score_errors;  // [rows]: how far float32 may have moved an exact score.
  float* maxima;        // [rows]
  float* cutoffs;       // [rows]: a block with no more weight is seen as its mean.
  float* gains;         // [rows]: scales the other blocks' offsets from their means.
};

// Softmax over a part of the keys: the output is total / sum, and weights are 2^(score - max).
struct Partial {
  float *max, *sum;       // [rows]
  float* total;           // [rows][width]
  int64_t* value_blocks;  // How many blocks' value codes `attend` read for a batch of rows.
  float* scratch;         // scratch_floats() of them.
  Peak* peaks;            // Null, or [rows], which `attend` and `dense_rows` raise.
  bool looks_on = false;  // Whether the same thread takes the blocks that follow.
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
  void (*select)(const Tile&, float max_value_step);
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
