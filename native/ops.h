// The index's operations, scheduled across threads. Callers have checked all shapes.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace foveal {

// Earlier positions are attended densely, which is faster there.
constexpr int64_t kDenseBefore = 4 * kBlock;

// Floats laid out as [batch, heads, tokens, dim], with the last axis contiguous.
struct Tensor {
  float* data;
  int64_t heads, tokens;
  int64_t batch_stride, head_stride, token_stride;

  float* row(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

// The keys that a query can see.
struct Keys {
  const Index& index;
  int64_t length;
  const bool* mask;  // [batch][length], or null for all.
};

struct Counts {
  int64_t exact, visible;  // Pairs of a key and a query head at a position.
  int64_t bytes;           // Read from the index.

  void operator+=(const Counts& other) {
    exact += other.exact, visible += other.visible, bytes += other.bytes;
  }
};

// Stores keys and values after the first `length` tokens, and codes the blocks they finish.
// Returns false if the storage type overflowed; the first `length` tokens are then unchanged.
bool append(const Index& index, int64_t length, const Tensor& keys, const Tensor& values);

// A key and its softmax weight. The weight is 0 if there is no such key.
struct Attended {
  int32_t token;
  float weight;
};

// Asks for each query head's heaviest key among `keys`, of those that it attends exactly. So it is
// the heaviest of all whenever that one's weight reaches the threshold. For a batch of one.
struct Watch {
  Range keys{};
  Attended* found = nullptr;  // [queries][stride], of which each head has one. Null asks nothing.
  int64_t queries = 0;        // The last so many.
  int64_t stride = 0;
};

// Causal attention, with the last query at the last key. A sliding window is attended densely, and
// adds only bytes to the counts.
struct Call {
  Keys keys;
  Tensor query;
  float scale, threshold;
  Tensor out;
  // Null, or zeroed [batch][query heads][queries][length] in which to mark the keys attended
  // exactly. Not for a sliding window.
  bool* exact;
  ScoreRules rules = {};
  Watch watch = {};
  int64_t first_tokens = 0;  // They stay in view beside a window.
  Tensor log_sums = {};      // If it has data, each row gets the log of its softmax's denominator.
};

// Where the tile of positions that starts at `first` ends.
int64_t tile_end(const Call& call, int64_t first);

// Does some heads and positions of a call, but skips a head whose pager overflows.
Counts attend_part(const Call& call, Range heads, Range positions);

// Marks the keys with q.k >= min_score in `hits`, which is shaped and zeroed like Call::exact.
// The index has no pager.
void search(const Keys& keys, const Tensor& query, double min_score, bool* hits);

}  // namespace foveal
