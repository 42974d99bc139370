// One call of attention, cut into jobs: a job is one tile of positions for one KV head. Selection
// always sees a whole tile, and sums are always taken in the same spans of blocks, so no bit of a
// position's output depends on the tiles, or on which threads run a job's steps.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "dispatch.h"
#include "tiles.h"

namespace foveal {

// A tile with the memory to run it.
struct Job {
  Tile tile;
  bool coded;              // Whether it attends through the codes, and not densely.
  int64_t blocks;          // Those to scan if coded, or else all up to its last position.
  int64_t first_block;     // Those before it lie outside a sliding window.
  int spans, span_blocks;  // Each span is summed apart, so that any thread may take it.
  int64_t opening_blocks;  // Those of any first tokens beside a window. They are the last span.
  Partial* partials;       // [spans]
  float* steps;            // [blocks]

  int rows() const { return tile.positions * tile.group; }
  bool is_opening(int64_t i) const { return opening_blocks && i == spans - 1; }
  Range span(int64_t i) const {
    if (is_opening(i)) return {0, opening_blocks};
    const int64_t begin = (first_block / span_blocks + i) * span_blocks;
    return {std::max(begin, first_block), std::min(begin + span_blocks, blocks)};
  }
};

class TiledCall {
 public:
  // Covers these heads and positions of the call, which must outlive it.
  TiledCall(const Call& call, Range heads, Range positions, int threads);

  // Jobs are numbered head by head. Within a head, the longest comes first.
  int64_t jobs() const { return int64_t(tiles_.size()) * shares_ * (heads_.end - heads_.begin); }
  int64_t cached_blocks() const { return start_ / kBlock; }  // Those before the first query.
  size_t job_bytes() const { return job_bytes_; }            // Enough for any job.
  int64_t scratch_size() const { return scratch_size_; }     // The floats that `attend` needs.

  // A job's steps, in order. Only a coded job scans and selects. Threads may share out the blocks
  // of its scan, and its spans.
  Job start(int64_t number, std::byte* memory) const;
  void scan(const Job& job, Range blocks) const { kernel_.scan(job.tile, blocks); }
  void select(const Job& job) const { kernel_.select(job.tile, max_value_step(job)); }
  void attend(const Job& job, int span, float* scratch, bool takes_next) const;
  void finish(const Job& job);

  Counts counts() const {
    return {exact_count_, visible_count_, bytes_read_};
  }  // Of finished jobs.

 private:
  struct Normaliser {
    float top, inverse;  // A score's weight is 2^(score - top) * inverse.
  };

  void separate_first_tokens();
  Job make_job(int64_t number, Carver& carver) const;
  float max_value_step(const Job& job) const;
  Normaliser write_output(const Job& job, int row, float* out) const;
  bool is_watched(int64_t position) const;
  void write_attended(const Job& job, int row, Normaliser normaliser) const;
  void mark_exact(const Job& job, int row) const;
  void count(const Job& job);

  const Kernels& kernel_ = kernels();
  const Call& call_;
  const Keys& keys_ = call_.keys;
  const Tensor& query_ = call_.query;
  const Range heads_;
  const float scale_;
  const int group_;
  int shares_ = 1;  // Dense jobs that are too few for the threads each take a share of the group.
  const int64_t start_;  // The first query's position.
  const int64_t first_watched_ = keys_.length - call_.watch.queries;
  std::vector<KeySet> visible_;
  std::vector<KeySet> opening_;  // The first tokens, which `visible_` then lacks. Laid out alike.
  std::vector<Range> tiles_;     // Of positions; the same for every head.
  size_t job_bytes_ = 0;
  int64_t scratch_size_ = 0;
  std::atomic<int64_t> exact_count_{0}, visible_count_{0}, bytes_read_{0};
};

}  // namespace foveal
