#include <algorithm>
#include <atomic>

#include "dispatch.h"
#include "paged.h"
#include "threads.h"

namespace foveal {

bool append(const Index& index, int64_t length, const Tensor& keys, const Tensor& values) {
  if (index.pager) return append_paged(index, length, keys, values);
  const Kernels& kernel = kernels();
  const int64_t end = length + keys.tokens, heads = int64_t(index.batch) * index.kv_heads;
  const int64_t first_block = length / kBlock, blocks = blocks_for(end) - first_block;
  // Copying a few rows takes less time than waking a thread.
  const int threads = end / kBlock > first_block ? thread_count() : 1;
  std::atomic<bool> fits{true};
  parallel_for(blocks * heads, threads, [&](int64_t task, int) {
    const int64_t block = first_block + task / heads, head = task % heads;
    const int64_t batch = head / index.kv_heads, kv_head = head % index.kv_heads;
    const int64_t stop = std::min(end, (block + 1) * kBlock);
    for (int64_t token = std::max(length, block * kBlock); token < stop; ++token) {
      if (!kernel.store(index, head, token, keys.row(batch, kv_head, token - length),
                        values.row(batch, kv_head, token - length))) {
        fits = false;
      }
    }
    if (index.codes && stop == (block + 1) * kBlock) kernel.encode(index, head, block);
  });
  return fits;
}

}  // namespace foveal
