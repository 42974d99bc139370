#include <algorithm>

#include "dispatch.h"
#include "threads.h"
#include "tiles.h"

namespace foveal {

void search(const Keys& keys, const Tensor& query, double min_score, bool* hits) {
  const Kernels& kernel = kernels();
  const Index& index = keys.index;
  const int64_t blocks = blocks_for(keys.length);
  const std::vector<KeySet> visible = visible_sets(keys);
  Tile shape{};
  shape.index = &index;
  shape.positions = 1;
  shape.group = int(query.heads / index.kv_heads);
  Workspace workspace;
  const int64_t tasks = query.tokens * index.batch * index.kv_heads;
  with_tiles(shape, blocks, tasks, workspace, [&](Tile& tile, int64_t task) {
    const int64_t token = task % query.tokens;
    tile.head = task / query.tokens;
    tile.visible = visible.data() + tile.head / index.kv_heads * blocks;
    load_queries(tile, query, token, 1.f);
    kernel.scan(tile, {0, keys.length / kBlock});
    for (int row = 0; row < tile.group; ++row) {
      kernel.search(tile, row, keys.length, min_score,
                    audit_row(hits, tile, query, token, row, keys.length));
    }
  });
}

}  // namespace foveal
