#include "tiles.h"

#include <algorithm>
#include <cmath>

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
  tile.query_norms = carver.take<float>(rows);
  if (blocks == 0) return;
  tile.maxima = carver.take<float>(rows);
  tile.cutoffs = carver.take<float>(rows);
  tile.gains = carver.take<float>(rows);
  Summaries& s = tile.summaries;
  s.stride = (blocks + kMaxLanes - 1) / kMaxLanes * kMaxLanes;
  for (float** array : {&s.top, &s.mass, &s.slope, &s.floor, &s.share}) {
    *array = carver.take<float>(rows * s.stride);
  }
  tile.estimates = carver.take<float>(blocks * rows * kBlock);
  // Room for every key, though only the pages that picks reach are ever touched.
  const int64_t stride = (blocks + 1) * kBlock + kMaxLanes;
  tile.picks = carver.take<Picks>(tile.positions);
  for (int position = 0; position < tile.positions; ++position) {
    uint32_t* tokens = carver.take<uint32_t>(stride);
    const Picks picks{tokens, tile.index->pager ? carver.take<uint32_t>(stride) : tokens,
                      carver.take<float>(tile.group * stride), 0, stride};
    if (tile.picks) tile.picks[position] = picks;
  }
}

void load_queries(const Tile& tile, const Tensor& query, int64_t first, float scale) {
  const Index& index = *tile.index;
  const int64_t batch = tile.head / index.kv_heads;
  for (int row = 0; row < tile.positions * tile.group; ++row) {
    const float* source = query.row(batch, query_head(tile, query, row), first + row / tile.group);
    float* target = tile.queries + row * index.width;
    double norm = 0;
    for (int c = 0; c < index.dim; ++c) {
      target[c] = source[c] * scale;
      norm += double(target[c]) * target[c];
    }
    std::fill(target + index.dim, target + index.width, 0.f);
    tile.query_norms[row] = float(std::sqrt(norm));
  }
}

bool* audit_row(bool* audit, const Tile& tile, const Tensor& query, int64_t first, int row,
                int64_t length) {
  const int64_t head =
      tile.head / tile.index->kv_heads * query.heads + query_head(tile, query, row);
  return audit + (head * query.tokens + first + row / tile.group) * length;
}

}  // namespace foveal
