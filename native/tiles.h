// Setting up a tile of queries, for attention and for search.
#pragma once

#include <vector>

#include "kernels.h"
#include "ops.h"
#include "threads.h"
#include "workspace.h"

namespace foveal {

// The key mask as bits, [batch][blocks]. Keys past the end are not visible.
std::vector<KeySet> visible_sets(const Keys& keys);

// Gives a tile its buffers. It is sized to scan `blocks` blocks, which may be none.
void allocate(Tile& tile, int64_t blocks, Carver& carver);

// Calls body(tile, task) in parallel, each with a copy of `shape` that can scan `blocks` blocks.
template <class Body>
void with_tiles(Tile shape, int64_t blocks, int64_t tasks, Workspace& workspace, Body body) {
  Carver measure;
  allocate(shape, blocks, measure);
  const int threads = thread_count();
  std::byte* memory = workspace.reserve(threads * measure.used());
  parallel_for(tasks, threads, [&](int64_t task, int worker) {
    Tile tile = shape;
    Carver carver(memory + worker * measure.used(), measure.used());
    allocate(tile, blocks, carver);
    body(tile, task);
  });
}

// The query head of a tile's row, within its row of the batch.
inline int64_t query_head(const Tile& tile, const Tensor& query, int row) {
  const int kv_heads = tile.index->kv_heads;
  return tile.head % kv_heads * (query.heads / kv_heads) + tile.first_in_group + row % tile.group;
}

// A coded key's score, as the scan estimated it.
inline float estimate_of(const Tile& tile, int row, int64_t token) {
  const int64_t block = token / kBlock, at = block * tile.summaries.stride + row;
  const int level =
      tile.levels[(block * tile.positions * tile.group + row) * kBlock + token % kBlock];
  return tile.summaries.offset[at] + tile.summaries.unit[at] * float(level - kMidLevel);
}

// Copies the tile's queries, from token `first` of `query` on, multiplied by `scale`.
void load_queries(const Tile& tile, const Tensor& query, int64_t first, float scale);

// The row of a [batch][query heads][queries][length] audit that belongs to a tile's row.
bool* audit_row(bool* audit, const Tile& tile, const Tensor& query, int64_t first, int row,
                int64_t length);

}  // namespace foveal
