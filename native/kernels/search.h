// Range search: the scan's bounds rule keys out, and float64 decides the rest.
#pragma once

#include "kernels/levels.h"
#include "kernels/rows.h"

namespace foveal::FOVEAL_TARGET {

inline void search(const Tile& tile, int row, int64_t length, double min_score, bool* hits) {
  const Index& index = *tile.index;
  const float* query = tile.queries + row * index.width;
  const float cut = __builtin_nextafterf(float(min_score), -kInfinity);
  uint32_t tokens[kBlock + kListStep];
  for (int64_t block = 0; block < blocks_for(length); ++block) {
    KeySet keys = tile.visible[block];
    if (is_full(keys) && is_bounded(radius_at(tile, row, block))) {
      tile.cutoffs[row] = cut;
      keys = Reach(tile, block, tile.cutoffs).take(row, 1);
    }
    const int count = list_tokens(keys, block, kBlock, tokens);
    with_storage(index.storage, [&](auto type) {
      for (int i = 0; i < count; ++i) {
        const auto* key = key_row<decltype(type)>(index, tile.head, tokens[i]);
        double score = 0;
        for (int c = 0; c < index.width; c += kLanes) {
          const F k = load(key + c);
          for (int lane = 0; lane < kLanes; ++lane) score += double(k[lane]) * query[c + lane];
        }
        hits[tokens[i]] = score >= min_score;
      }
    });
  }
}

}  // namespace foveal::FOVEAL_TARGET
