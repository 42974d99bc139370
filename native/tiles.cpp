#include "tiles.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace foveal {

std::vector<KeySet> visible_sets(const Keys& keys) {
  const int64_t blocks = blocks_for(keys.length);
  std::vector<KeySet> sets(keys.index.batch * blocks);
  for (int64_t row = 0; row < keys.index.batch; ++row) {
    for (int64_t start = 0; start < keys.length; start += 64) {
      const int count = int(std::min<int64_t>(keys.length - start, 64));
      uint64_t bits = ~0ull >> (64 - count);
      if (keys.mask) {
        const bool* mask = keys.mask + row * keys.length + start;
        for (int i = 0; i < count; ++i) bits ^= uint64_t(!mask[i]) << i;
      }
      sets[row * blocks + start / kBlock].words[start % kBlock / 64] = bits;
    }
  }
  return sets;
}

void allocate(Tile& tile, int64_t blocks, Carver& carver) {
  const int64_t rows = tile.positions * tile.group;
  tile.queries = carver.take<float>(rows * tile.index->width);
  Summaries& s = tile.summaries;
  s.stride = int(rows + kMaxLanes - 1) / kMaxLanes * kMaxLanes;
  tile.query_norms = carver.take<float>(s.stride);
  if (blocks == 0) return;
  for (float** array : {&tile.pick_tops, &tile.pick_masses, &tile.score_errors, &tile.maxima,
                        &tile.cutoffs, &tile.gains}) {
    *array = carver.take<float>(s.stride);
  }
  for (float** array : {&s.unit, &s.offset, &s.slope, &s.floor, &s.top, &s.mass, &s.weight}) {
    *array = carver.take<float>(blocks * s.stride);
  }
  s.top_level = carver.take<uint32_t>(blocks * s.stride);
  tile.bars = carver.take<uint32_t>(2 * s.stride);
  tile.levels = carver.take<uint16_t>(blocks * rows * kBlock);
  // Room for every key, though only the pages that picks reach are ever touched.
  const int64_t stride = (blocks + 1) * kBlock + kMaxLanes;
  tile.picks = carver.take<Picks>(tile.positions);
  float* scores = carver.take<float>(rows * stride);
  for (int position = 0; position < tile.positions; ++position) {
    uint32_t* tokens = carver.take<uint32_t>(stride);
    uint32_t* places = tile.index->pager ? carver.take<uint32_t>(stride) : tokens;
    if (!tile.picks) continue;
    tile.picks[position] = {tokens, places, scores + position * tile.group * stride, 0, 0, stride};
  }
}

void load_queries(const Tile& tile, const Tensor& query, int64_t first, float scale) {
  const Index& index = *tile.index;
  const int64_t batch = tile.head / index.kv_heads;
  const int64_t head = query_head(tile, query, 0);
  const int rows = tile.positions * tile.group;
  const auto source_of = [&](int row) {
    return query.row(batch, head + row % tile.group, first + row / tile.group);
  };
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < index.dim; c += 16) __builtin_prefetch(source_of(row) + c);
  }
  for (int row = 0; row < rows; ++row) {
    const float* source = source_of(row);
    float* target = tile.queries + row * index.width;
    for (int c = 0; c < index.dim; ++c) target[c] = source[c] * scale;
    if (index.dim < index.width) std::fill(target + index.dim, target + index.width, 0.f);
    double squares[kWidthUnit] = {};  // Separate sums, which do not wait for each other.
    for (int c = 0; c < index.width; c += kWidthUnit) {
      for (int i = 0; i < kWidthUnit; ++i) squares[i] += double(target[c + i]) * target[c + i];
    }
    tile.query_norms[row] = float(std::sqrt(std::reduce(squares, squares + kWidthUnit)));
  }
  std::fill(tile.query_norms + rows, tile.query_norms + tile.summaries.stride, 0.f);
}

bool* audit_row(bool* audit, const Tile& tile, const Tensor& query, int64_t first, int row,
                int64_t length) {
  const int64_t head =
      tile.head / tile.index->kv_heads * query.heads + query_head(tile, query, row);
  return audit + (head * query.tokens + first + row / tile.group) * length;
}

}  // namespace foveal
