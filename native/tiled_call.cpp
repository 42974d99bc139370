#include "tiled_call.h"

#include <cmath>
#include <limits>

#include "pager.h"

namespace foveal {
namespace {

constexpr int kPagedRows = 12;  // More would pick more rows than a pager may have room for.
constexpr int kDenseRows = 2 * kMaxPanelRows;
constexpr int kMinPanelRows = 12;   // Fewer would leave most of a panel empty.
constexpr float kCoarseValues = 4;  // Times the median value step.

bool uses_codes(const Call& call) { return call.threshold > 0 && !call.rules.window; }

bool is_coded(const Call& call, int64_t position) {
  return uses_codes(call) && position >= kDenseBefore;
}

// A lone KV head has no other to keep the threads busy, so a short text is cut more finely.
int coded_span_blocks(const Index& index, int64_t blocks) {
  return index.kv_heads > 1 ? kSpanBlocks : int(std::clamp<int64_t>(blocks / 8, 2, kSpanBlocks));
}

}  // namespace

int64_t tile_end(const Call& call, int64_t first) {
  const int group = int(call.query.heads / call.keys.index.kv_heads);
  const bool coded = is_coded(call, first);
  const int rows = !coded ? kDenseRows : call.keys.index.pager ? kPagedRows : kCodedRows;
  const int64_t end = first + std::max(rows / group, 1);
  if (coded) return std::min({end, call.keys.length, (first / kBlock + 1) * kBlock});
  return std::min({end, call.keys.length, uses_codes(call) ? kDenseBefore : end});
}

TiledCall::TiledCall(const Call& call, Range heads, Range positions, int threads)
    : call_(call),
      heads_(heads),
      scale_(float(call.scale * M_LOG2E)),
      group_(int(query_.heads / keys_.index.kv_heads)),
      start_(keys_.length - query_.tokens),
      visible_(visible_sets(keys_)) {
  if (call.first_tokens) separate_first_tokens();
  for (int64_t first = positions.begin; first < positions.end; first = tiles_.back().end) {
    tiles_.push_back({first, std::min(tile_end(call, first), positions.end)});
  }
  if (!is_coded(call, positions.end - 1)) {
    while (shares_ < group_ && (jobs() < threads || group_ % shares_)) ++shares_;
  }
  // The longest go first, so that the threads finish together.
  std::reverse(tiles_.begin(), tiles_.end());
  for (size_t i = 0; i < tiles_.size(); ++i) {
    // Within a block, a tile needs no more than a later one that is as long.
    const auto length = [&](size_t n) { return tiles_[n].end - tiles_[n].begin; };
    const bool is_covered = i > 0 && is_coded(call, tiles_[i].begin) && tiles_[i].end % kBlock &&
                            length(i) <= length(i - 1);
    if (is_covered) continue;
    Carver measure;
    const Job job = make_job(i, measure);
    job_bytes_ = std::max(job_bytes_, measure.used());
    scratch_size_ = std::max(scratch_size_, scratch_floats(job.rows(), keys_.index.width));
  }
}

void TiledCall::separate_first_tokens() {
  opening_.resize(visible_.size());
  const int64_t count = std::min(call_.first_tokens, keys_.length);
  for (size_t row = 0; row < visible_.size(); row += blocks_for(keys_.length)) {
    for (int64_t start = 0; start < count; start += 64) {
      const int64_t block = row + start / kBlock, word = start % kBlock / 64;
      const uint64_t first = ~0ull >> (64 - std::min<int64_t>(count - start, 64));
      opening_[block].words[word] = visible_[block].words[word] & first;
      visible_[block].words[word] &= ~first;
    }
  }
}

Job TiledCall::make_job(int64_t number, Carver& carver) const {
  const Range positions = tiles_[number % tiles_.size()];
  const int width = keys_.index.width;
  Job job{};
  Tile& tile = job.tile;
  tile.index = &keys_.index;
  const int64_t share = number / tiles_.size();
  tile.head = heads_.begin + share / shares_;
  tile.first = positions.begin;
  tile.positions = int(positions.end - positions.begin);
  tile.group = group_ / shares_;
  tile.first_in_group = int(share % shares_) * tile.group;
  const auto [window, softcap, sinks] = call_.rules;
  tile.rules = {window, softcap * kLog2E, sinks ? sinks + query_head(tile, query_, 0) : nullptr};
  tile.visible = visible_.data() + tile.head / keys_.index.kv_heads * blocks_for(keys_.length);
  tile.threshold = call_.threshold;
  tile.watched = call_.watch.keys;
  job.coded = is_coded(call_, tile.first);
  job.blocks = job.coded ? tile.first / kBlock : blocks_for(positions.end);
  job.first_block = window ? std::max<int64_t>(tile.first + 1 - window, 0) / kBlock : 0;
  job.span_blocks = job.coded ? coded_span_blocks(keys_.index, job.blocks) : kSpanBlocks;
  job.spans = int((job.blocks - 1) / job.span_blocks - job.first_block / job.span_blocks + 1);
  job.opening_blocks = std::min(blocks_for(call_.first_tokens), job.blocks);
  job.spans += job.opening_blocks > 0;
  allocate(tile, job.coded ? job.blocks : 0, carver);
  job.steps = carver.take<float>(job.blocks);
  job.partials = carver.take<Partial>(job.spans);
  for (int i = 0; i < job.spans; ++i) {
    const Partial partial{carver.take<float>(job.rows()),
                          carver.take<float>(job.rows()),
                          carver.take<float>(job.rows() * width),
                          carver.take<int64_t>(1),
                          nullptr,
                          positions.end > first_watched_ ? carver.take<Peak>(job.rows()) : nullptr};
    if (job.partials) job.partials[i] = partial;
  }
  return job;
}

Job TiledCall::start(int64_t number, std::byte* memory) const {
  Carver carver(memory, job_bytes_);
  const Job job = make_job(number, carver);
  load_queries(job.tile, query_, job.tile.first - start_, scale_);
  return job;
}

// Value codes carry no bound, so a block far coarser than the head's others is attended exactly.
float TiledCall::max_value_step(const Job& job) const {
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

void TiledCall::attend(const Job& job, int span, float* scratch, bool takes_next) const {
  Partial& partial = job.partials[span];
  partial.looks_on = takes_next;
  partial.scratch = scratch;
  if (partial.peaks) std::fill_n(partial.peaks, job.rows(), Peak{});
  const bool in_panels = job.rows() >= kMinPanelRows && !partial.peaks;
  const auto dense = in_panels ? kernel_.dense_panels : kernel_.dense_rows;
  if (job.is_opening(span)) {
    Tile tile = job.tile;
    tile.rules.window = 0;
    tile.visible = opening_.data() + (tile.visible - visible_.data());
    return dense(tile, job.span(span), partial);
  }
  (job.coded ? kernel_.attend : dense)(job.tile, job.span(span), partial);
}

void TiledCall::finish(const Job& job) {
  if (keys_.index.pager && keys_.index.pager->overflowed(job.tile.head)) return;
  const Tile& tile = job.tile;
  const int64_t batch = tile.head / keys_.index.kv_heads, head = query_head(tile, query_, 0);
  for (int position = 0, row = 0; position < tile.positions; ++position) {
    for (int g = 0; g < tile.group; ++g, ++row) {
      const int64_t query = tile.first - start_ + position;
      const Normaliser normaliser = write_output(job, row, call_.out.row(batch, head + g, query));
      if (call_.log_sums.data) {
        *call_.log_sums.row(batch, head + g, query) =
            normaliser.top / kLog2E - std::log(normaliser.inverse);
      }
      if (is_watched(tile.first + position)) write_attended(job, row, normaliser);
      if (call_.exact) mark_exact(job, row);
    }
  }
  count(job);
}

// Merges the spans' softmaxes. A query that sees no key gives zeros.
TiledCall::Normaliser TiledCall::write_output(const Job& job, int row, float* out) const {
  const Index& index = keys_.index;
  const Tile& tile = job.tile;
  const float sink = tile.rules.sinks ? tile.rules.sinks[row % tile.group] * kLog2E : -INFINITY;
  float top = std::max(std::numeric_limits<float>::lowest(), sink);
  for (int i = 0; i < job.spans; ++i) top = std::max(top, job.partials[i].max[row]);
  float sum = tile.rules.sinks ? std::exp2(sink - top) : 0;
  for (int i = 0; i < job.spans; ++i) {
    float& weight = job.partials[i].max[row];  // Replaces the span's maximum.
    weight = weight == top ? 1 : std::exp2(weight - top);
    sum += weight * job.partials[i].sum[row];
  }
  const float inverse = sum == 0 ? 1 : 1 / sum;
  for (int start = 0; start < index.dim; start += kWidthUnit) {
    float merged[kWidthUnit] = {};  // Few enough for registers.
    for (int i = 0; i < job.spans; ++i) {
      const float weight = job.partials[i].max[row] * inverse;
      const float* total = job.partials[i].total + row * index.width + start;
      for (int c = 0; c < kWidthUnit; ++c) merged[c] += weight * total[c];
    }
    if (start + kWidthUnit <= index.dim) {
      std::copy_n(merged, kWidthUnit, out + start);
    } else {
      std::copy_n(merged, index.dim - start, out + start);
    }
  }
  return {top, inverse};
}

// A window that hides part of the text says nothing about which part matters.
bool TiledCall::is_watched(int64_t position) const {
  return position >= first_watched_ && (!call_.rules.window || position < call_.rules.window);
}

void TiledCall::write_attended(const Job& job, int row, Normaliser normaliser) const {
  Peak peak;
  for (int i = 0; i < job.spans; ++i) {
    if (job.partials[i].peaks[row].score > peak.score) peak = job.partials[i].peaks[row];
  }
  const int64_t query = job.tile.first + row / job.tile.group - first_watched_;
  call_.watch.found[query * call_.watch.stride + query_head(job.tile, query_, row)] = {
      int32_t(peak.token), std::exp2(peak.score - normaliser.top) * normaliser.inverse};
}

void TiledCall::mark_exact(const Job& job, int row) const {
  const Tile& tile = job.tile;
  bool* marks = audit_row(call_.exact, tile, query_, tile.first - start_, row, keys_.length);
  if (job.coded) {
    const Picks& picks = tile.picks[row / tile.group];
    for (int64_t i = 0; i < picks.count; ++i) marks[picks.tokens[i]] = true;
  } else {
    for (int64_t token = 0; token <= tile.first + row / tile.group; ++token) {
      marks[token] = contains(tile.visible[token / kBlock], token % kBlock);
    }
  }
}

void TiledCall::count(const Job& job) {
  const Tile& tile = job.tile;
  if (tile.first_in_group > 0) return;  // The first share counts for the whole group.
  const int width = keys_.index.width;
  const int64_t row_bytes = 2 * width * element_bytes(keys_.index.storage);
  if (const int64_t window = tile.rules.window) {
    for (int i = 0; i < tile.positions; ++i) {
      bytes_read_ += std::min(tile.first + i + 1, window + call_.first_tokens) * row_bytes;
    }
    return;
  }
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

  int64_t bytes = exact * row_bytes;
  if (job.coded) {
    bytes += job.blocks * (record_bytes(width) - value_bytes(width));
    for (int i = 0; i < job.spans; ++i) bytes += *job.partials[i].value_blocks * value_bytes(width);
  }
  bytes_read_ += bytes;
}

}  // namespace foveal
