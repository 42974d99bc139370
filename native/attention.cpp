// Cuts a call into tiles, and runs them. Where tiles are too few to keep the threads level, some
// are split along the keys as well. Selection always sees a whole tile, and sums are always taken
// in the same spans, so no bit of a position's output depends on the tiles or the split.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <thread>

#include "dispatch.h"
#include "paged.h"
#include "pager.h"
#include "threads.h"
#include "tiles.h"

namespace foveal {
namespace {

constexpr int kCodedRows = 12;  // More would push a tile's estimates out of the cache.
constexpr int kDenseRows = 2 * kMaxPanelRows;
constexpr int kMinPanelRows = 12;  // Fewer would leave most of a panel empty.
constexpr int kAmpleJobsPerThread = 16;
constexpr int kMinScanPieces = 3;
constexpr int kMinScanBlocks = 2;
constexpr int kSpanBlocks = 16;     // That are summed apart, so that any thread may take them.
constexpr float kCoarseValues = 4;  // Times the median value step.

bool is_coded(const Call& call, int64_t position) {
  return call.threshold > 0 && position >= kDenseBefore;
}

// A tile with the memory to run it.
struct Job {
  Tile tile;
  bool coded;
  int64_t blocks;  // Those to scan if coded, or else all that it attends.
  int spans;
  Partial* partials;  // [spans]
  float* steps;       // [blocks]

  int rows() const { return tile.positions * tile.group; }
  Range piece(int i, int pieces) const { return {blocks * i / pieces, blocks * (i + 1) / pieces}; }
  Range span(int64_t i) const { return {i * kSpanBlocks, std::min((i + 1) * kSpanBlocks, blocks)}; }
};

// Whichever thread ends a step's last part goes on to the work that needs them all.
struct alignas(64) SplitJob {
  Job job;
  std::atomic<int> scanned{0}, attended{0};
  std::atomic<bool> selected{false};
};

class Attention {
 public:
  Attention(const Call& call, Range heads, Range positions)
      : call_(call),
        heads_(heads),
        scale_(float(call.scale * M_LOG2E)),
        group_(int(query_.heads / keys_.index.kv_heads)),
        start_(keys_.length - query_.tokens),
        visible_(visible_sets(keys_)) {
    for (int64_t first = positions.begin; first < positions.end; first = tiles_.back().end) {
      tiles_.push_back({first, std::min(tile_end(call, first), positions.end)});
    }
    // The longest go first, so that the threads finish together.
    std::reverse(tiles_.begin(), tiles_.end());
  }

  Counts run() {
    const int threads = thread_count();
    const int64_t jobs = int64_t(tiles_.size()) * (heads_.end - heads_.begin);
    const int64_t wanted = std::max<int64_t>(kMinScanPieces, (4 * threads + jobs - 1) / jobs);
    const int pieces = int(std::clamp<int64_t>(start_ / kBlock / kMinScanBlocks, 1, wanted));
    const bool uneven = threads > 1 && pieces > 1 && jobs < kAmpleJobsPerThread * threads;
    const int64_t split = uneven ? std::min<int64_t>(jobs, 2 * threads) : 0, whole = jobs - split;

    int rows = 0, spans = 0;
    for (size_t i = 0; i < tiles_.size(); ++i) {
      Carver measure;
      const Job job = make_job(i, measure);
      rows = std::max(rows, job.rows());
      spans = std::max(spans, job.spans);
      job_bytes_ = std::max(job_bytes_, measure.used());
    }
    const size_t all_jobs = (split + (whole ? threads : 0)) * job_bytes_;
    const int64_t floats = scratch_floats(rows, keys_.index.width);
    Carver measure;
    measure.take<float>(floats);
    static thread_local Workspace workspace;
    memory_ = workspace.reserve(all_jobs + threads * measure.used());
    Carver carver(memory_ + all_jobs, threads * measure.used());
    for (int i = 0; i < threads; ++i) scratch_.push_back(carver.take<float>(floats));
    std::vector<SplitJob> shared(split);
    for (int64_t i = 0; i < split; ++i) shared[i].job = start_job(whole + i, i);

    // The split jobs' scans come first and their small last steps last, to even out the finish.
    const int64_t scans = split * pieces;
    parallel_for(scans + whole + split * spans, threads, [&](int64_t task, int worker) {
      if (task < scans) return scan_piece(shared[task / pieces], int(task % pieces), pieces);
      if ((task -= scans) < whole) return run_whole(start_job(task, split + worker), worker);
      task -= whole;
      attend_span(shared[task / spans], int(task % spans), worker);
    });
    return {exact_count_, visible_count_, bytes_read_};
  }

 private:
  Job make_job(int64_t number, Carver& carver) const {
    const Range positions = tiles_[number % tiles_.size()];
    const int width = keys_.index.width;
    Job job{};
    Tile& tile = job.tile;
    tile.index = &keys_.index;
    tile.head = heads_.begin + number / tiles_.size();
    tile.first = positions.begin;
    tile.positions = int(positions.end - positions.begin);
    tile.group = group_;
    tile.visible = visible_.data() + tile.head / keys_.index.kv_heads * blocks_for(keys_.length);
    tile.threshold = call_.threshold;
    job.coded = is_coded(call_, tile.first);
    job.blocks = job.coded ? tile.first / kBlock : blocks_for(positions.end);
    job.spans = int((job.blocks + kSpanBlocks - 1) / kSpanBlocks);
    allocate(tile, job.coded ? job.blocks : 0, carver);
    job.steps = carver.take<float>(job.blocks);
    job.partials = carver.take<Partial>(job.spans);
    for (int i = 0; i < job.spans; ++i) {
      const Partial partial{carver.take<float>(job.rows()), carver.take<float>(job.rows()),
                            carver.take<float>(job.rows() * width), carver.take<int64_t>(1),
                            nullptr};
      if (job.partials) job.partials[i] = partial;
    }
    return job;
  }

  Job start_job(int64_t number, int64_t slot) const {
    Carver carver(memory_ + slot * job_bytes_, job_bytes_);
    const Job job = make_job(number, carver);
    load_queries(job.tile, query_, job.tile.first - start_, scale_);
    return job;
  }

  void run_whole(const Job& job, int worker) {
    if (job.coded) {
      kernel_.scan(job.tile, {0, job.blocks});
      select(job);
    }
    for (int span = 0; span < job.spans; ++span) attend(job, span, worker);
    finish(job);
  }

  void scan_piece(SplitJob& split, int piece, int pieces) const {
    const Job& job = split.job;
    if (!job.coded) return;
    kernel_.scan(job.tile, job.piece(piece, pieces));
    if (++split.scanned < pieces) return;
    select(job);
    split.selected = true;
  }

  void attend_span(SplitJob& split, int span, int worker) {
    const Job& job = split.job;
    if (span >= job.spans) return;
    // Tasks are drawn in order, so what this waits for is already running.
    while (job.coded && !split.selected) std::this_thread::yield();
    attend(job, span, worker);
    if (++split.attended == job.spans) finish(job);
  }

  // Value codes carry no bound, so a block far coarser than the head's others is attended exactly.
  float max_value_step(const Job& job) const {
    float* end = job.steps;
    for (int64_t block = 0; block < job.blocks; ++block) {
      if (!is_full(job.tile.visible[block])) continue;
      const float step = record_at(keys_.index, job.tile.head, block).header->value_step;
      if (std::isfinite(step)) *end++ = step;
    }
    if (end == job.steps) return 0;
    const auto [finest, coarsest] = std::minmax_element(job.steps, end);
    if (*coarsest <= kCoarseValues * *finest) return *coarsest;  // The usual case needs no median.
    float* median = job.steps + (end - job.steps - 1) / 2;
    std::nth_element(job.steps, median, end);
    return kCoarseValues * *median;
  }

  void select(const Job& job) const {
    const float limit = max_value_step(job);
    for (int i = 0; i < job.tile.positions; ++i) kernel_.select(job.tile, i, limit);
  }

  void attend(const Job& job, int span, int worker) const {
    job.partials[span].scratch = scratch_[worker];
    const auto dense = job.rows() >= kMinPanelRows ? kernel_.dense_panels : kernel_.dense_rows;
    (job.coded ? kernel_.attend : dense)(job.tile, job.span(span), job.partials[span]);
  }

  void finish(const Job& job) {
    if (keys_.index.pager && keys_.index.pager->overflowed(job.tile.head)) return;
    for (int row = 0; row < job.rows(); ++row) {
      write_output(job, row);
      if (call_.exact) mark_exact(job, row);
    }
    count(job);
  }

  // Merges the spans' softmaxes. A query that sees no key gives zeros.
  void write_output(const Job& job, int row) const {
    const Index& index = keys_.index;
    const Tile& tile = job.tile;
    float* out = call_.out.row(tile.head / index.kv_heads,
                               tile.head % index.kv_heads * group_ + row % group_,
                               tile.first - start_ + row / group_);
    float top = std::numeric_limits<float>::lowest(), sum = 0;
    for (int i = 0; i < job.spans; ++i) top = std::max(top, job.partials[i].max[row]);
    std::fill_n(out, index.dim, 0.f);
    for (int i = 0; i < job.spans; ++i) {
      const Partial& partial = job.partials[i];
      const float weight = std::exp2(partial.max[row] - top);
      const float* total = partial.total + row * index.width;
      sum += weight * partial.sum[row];
      for (int c = 0; c < index.dim; ++c) out[c] += weight * total[c];
    }
    if (sum == 0) return;
    for (int c = 0; c < index.dim; ++c) out[c] /= sum;
  }

  void mark_exact(const Job& job, int row) const {
    const Tile& tile = job.tile;
    bool* marks = audit_row(call_.exact, tile, query_, tile.first - start_, row, keys_.length);
    if (job.coded) {
      const Picks& picks = tile.picks[row / group_];
      for (int64_t i = 0; i < picks.count; ++i) marks[picks.tokens[i]] = true;
    } else {
      for (int64_t token = 0; token <= tile.first + row / group_; ++token) {
        marks[token] = contains(tile.visible[token / kBlock], token % kBlock);
      }
    }
  }

  void count(const Job& job) {
    const Tile& tile = job.tile;
    int64_t seen = 0, visible = 0, exact = 0;
    for (int64_t start = 0; start < tile.first; start += 64) {
      const uint64_t bits = tile.visible[start / kBlock].words[start % kBlock / 64];
      const int64_t later = std::max<int64_t>(start + 64 - tile.first, 0);
      seen += bits == ~0ull ? 64 - later : __builtin_popcountll(bits << later);
    }
    for (int i = 0; i < tile.positions; ++i) {
      seen += contains(tile.visible[(tile.first + i) / kBlock], (tile.first + i) % kBlock);
      visible += seen;
      exact += job.coded ? tile.picks[i].count : seen;
    }
    exact_count_ += exact * group_;
    visible_count_ += visible * group_;

    const int width = keys_.index.width;
    int64_t bytes = exact * 2 * width * element_bytes(keys_.index.storage);
    if (job.coded) {
      bytes += job.blocks * (record_bytes(width) - value_bytes(width));
      for (int i = 0; i < job.spans; ++i)
        bytes += *job.partials[i].value_blocks * value_bytes(width);
    }
    bytes_read_ += bytes;
  }

  const Kernels& kernel_ = kernels();
  const Call& call_;
  const Keys& keys_ = call_.keys;
  const Tensor& query_ = call_.query;
  const Range heads_;
  const float scale_;
  const int group_;
  const int64_t start_;  // The first query's position.
  const std::vector<KeySet> visible_;
  std::vector<Range> tiles_;  // Of positions; the same for every head.
  size_t job_bytes_ = 0;
  std::byte* memory_ = nullptr;
  std::vector<float*> scratch_;  // For each worker.
  std::atomic<int64_t> exact_count_{0}, visible_count_{0}, bytes_read_{0};
};

}  // namespace

int64_t tile_end(const Call& call, int64_t first) {
  const int group = int(call.query.heads / call.keys.index.kv_heads);
  const bool coded = is_coded(call, first);
  const int64_t end = first + std::max((coded ? kCodedRows : kDenseRows) / group, 1);
  if (coded) return std::min({end, call.keys.length, (first / kBlock + 1) * kBlock});
  return std::min({end, call.keys.length, call.threshold > 0 ? kDenseBefore : end});
}

Counts attend_part(const Call& call, Range heads, Range positions) {
  return Attention(call, heads, positions).run();
}

Counts attention(const Keys& keys, const Tensor& query, float scale, float threshold,
                 const Tensor& out, bool* exact) {
  if (query.tokens == 0) return {};
  const Call call{keys, query, scale, threshold, out, exact};
  if (keys.index.pager) return attention_paged(call);
  return attend_part(call, {0, int64_t(keys.index.batch) * keys.index.kv_heads},
                     {keys.length - query.tokens, keys.length});
}

}  // namespace foveal
