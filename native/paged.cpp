#include "paged.h"

#include <algorithm>
#include <functional>

#include "dispatch.h"
#include "pager.h"
#include "system.h"
#include "threads.h"
#include "tiles.h"

namespace foveal {
namespace {

// More queries pick so many rows that reading a head whole, in order, is quicker.
constexpr int64_t kMaxPagedQueries = 64;

int64_t heads_of(const Index& index) { return int64_t(index.batch) * index.kv_heads; }

// One head's rows, whole. They are mapped so that the memory goes back when the call ends.
class Stage {
 public:
  explicit Stage(const Call& call)
      : call_(call),
        head_bytes_(2 * kBlock * call.keys.index.width * element_bytes(call.keys.index.storage)),
        pages_(blocks_for(call.keys.length)) {}

  Stage(const Stage&) = delete;

  ~Stage() {
    if (rows_) os::unmap_memory(rows_, pages_.size() * head_bytes_);
  }

  Counts attend(int64_t head, Range positions) {
    Index index = call_.keys.index;
    load(*index.pager, head, blocks_in_view(positions));
    index.pages = pages_.data();
    index.pager = nullptr;
    const Keys keys{index, call_.keys.length, call_.keys.mask};
    return attend_part({keys, call_.query, call_.scale, call_.threshold, call_.out, call_.exact,
                        call_.rules, call_.watch, call_.first_tokens, call_.log_sums},
                       {head, head + 1}, positions);
  }

 private:
  std::vector<int64_t> blocks_in_view(Range positions) const {
    const int64_t window = call_.rules.window, opening = blocks_for(call_.first_tokens);
    const int64_t first = window ? (positions.begin + 1 - window) / kBlock : 0;
    std::vector<int64_t> blocks;
    for (int64_t block = 0; block < blocks_for(positions.end); ++block) {
      if (block < opening || block >= first) blocks.push_back(block);
    }
    return blocks;
  }

  void load(Pager& pager, int64_t head, const std::vector<int64_t>& blocks) {
    if (!rows_) rows_ = static_cast<uint8_t*>(os::map_memory(pages_.size() * head_bytes_));
    for (const int64_t block : blocks) {
      pager.request_head(head, block);
      // The kernels add the head's offset within a page.
      pages_[block] = reinterpret_cast<uint8_t*>(uintptr_t(rows_) + (block - head) * head_bytes_);
    }
    parallel_for(blocks.size(), thread_count(), [&](int64_t i, int) {
      pager.read_head(head, blocks[i], rows_ + blocks[i] * head_bytes_);
    });
    pager.check();
  }

  const Call& call_;
  const int64_t head_bytes_;
  std::vector<uint8_t*> pages_;
  uint8_t* rows_ = nullptr;
};

// The tokens of a tile's `count` highest estimates.
std::vector<uint32_t> highest(const Tile& tile, int64_t blocks, size_t count) {
  std::vector<std::pair<float, uint32_t>> heap(count, {-__builtin_inff(), 0});
  for (uint32_t token = 0; count > 0 && token < blocks * kBlock; ++token) {
    const float estimate = estimate_of(tile, 0, token);
    if (!(estimate > heap.front().first)) continue;
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    heap.back() = {estimate, token};
    std::push_heap(heap.begin(), heap.end(), std::greater());
  }
  std::vector<uint32_t> tokens;
  for (const auto& entry : heap) tokens.push_back(entry.second);
  return tokens;
}

}  // namespace

bool append_paged(const Index& index, int64_t length, const Tensor& keys, const Tensor& values) {
  for (int64_t done = 0, count; done < keys.tokens; done += count) {
    const int64_t block = (length + done) / kBlock, offset = (length + done) % kBlock;
    count = std::min(keys.tokens - done, kBlock - offset);
    const auto part = [&](Tensor tensor) {
      tensor.data = tensor.row(0, 0, done);
      tensor.tokens = count;
      return tensor;
    };
    index.pager->open_tail(length + done);
    Index tail = index;  // The unfinished block, as an index of its own.
    tail.codes += block;
    tail.pager = nullptr;
    if (!append(tail, offset, part(keys), part(values))) return false;
    if (offset + count == kBlock) index.pager->write_block(block, index.pages[0]);
  }
  return true;
}

Counts attention_paged(const Call& call) {
  Pager& pager = *call.keys.index.pager;
  pager.check_owner();
  const std::lock_guard lock(pager.turn);
  const int64_t heads = heads_of(call.keys.index), end = call.keys.length;
  const int64_t start = end - call.query.tokens;
  Stage stage(call);
  Counts counts{};
  const bool is_dense = call.threshold == 0 || call.rules.window;
  if (is_dense || start < kDenseBefore || end - start > kMaxPagedQueries) {
    for (int64_t head = 0; head < heads; ++head) counts += stage.attend(head, {start, end});
    return counts;
  }
  // One tile a head at a time, so that no two threads fetch one row.
  for (Range positions{start, start}; positions.end < end;) {
    positions = {positions.end, tile_end(call, positions.end)};
    pager.start_round();
    try {
      counts += attend_part(call, {0, heads}, positions);
    } catch (...) {
      pager.forget_all();  // Some rows may have a slot that was never filled.
      throw;
    }
    pager.check();
    for (int64_t head = 0; head < heads; ++head) {
      if (pager.overflowed(head)) counts += stage.attend(head, positions);
    }
  }
  return counts;
}

void request_forecast(const Index& index, int64_t length, const Tensor& forecast) {
  const std::lock_guard lock(index.pager->turn);
  const int64_t blocks = length / kBlock;
  if (blocks == 0) return;
  const std::vector<KeySet> visible(blocks, {~0ull, ~0ull});
  Tile shape{};
  shape.index = &index;
  shape.positions = shape.group = 1;
  shape.visible = visible.data();
  static thread_local Workspace workspace;
  with_tiles(shape, blocks, heads_of(index), workspace, [&](Tile& tile, int64_t head) {
    tile.head = head;
    load_queries(tile, forecast, 0, 1.f);
    kernels().scan(tile, {0, blocks});
    index.pager->request_rows(head, highest(tile, blocks, index.pager->recent(head).size()),
                              length);
  });
}

void request_recent(const Index& index, int64_t length) {
  const std::lock_guard lock(index.pager->turn);
  parallel_for(heads_of(index), thread_count(), [&](int64_t head, int) {
    index.pager->request_rows(head, index.pager->recent(head), length);
  });
}

}  // namespace foveal
