// The exact rows of an index that keeps them in files, with a bounded number in memory.
//
// Such an index's pages are not its blocks. The first holds the unfinished block, and the others
// are slots for the rows that queries have picked. A row's place counts through those pages.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "layout.h"
#include "row_files.h"
#include "working_set.h"

namespace foveal {

// Rows are counted once for each KV head, and only outside the unfinished block.
struct Traffic {
  int64_t held, requested, missed;  // Picked rows: in memory, requested ahead, or neither.
  int64_t requests;                 // Rows that were requested ahead.
  int64_t bytes_read;
};

class Pager {
 public:
  // Becomes the pager of `index`. `spill` takes the blocks that it writes. Both must outlive it.
  Pager(Index& index, int64_t blocks, int64_t pages, const RowFile& spill);

  static int64_t bytes(int64_t heads, int64_t blocks, int64_t pages) {
    return heads * WorkingSet::bytes(blocks * kBlock, pages * kBlock) + blocks * sizeof(Extent);
  }

  // These change blocks, and throw RowsError. A page is [heads][keys, values][kBlock][width].
  void map_block(int64_t block, const Extent& extent);
  void write_block(int64_t block, const uint8_t* page);
  void read_block(int64_t block, uint8_t* page);
  // Makes the first page stand for the block of token `length`, with the tokens before it.
  void open_tail(int64_t length);
  // Takes over the first `blocks` of a pager with the same rows and spill file.
  void inherit(const Pager& other, int64_t blocks);

  // One thread a head may call these at once. They leave failures to `check`.
  void start_round(int64_t head);
  void fetch(int64_t head, const uint32_t* tokens, int64_t count, uint32_t* places);
  void request_rows(int64_t head, const std::vector<uint32_t>& tokens, int64_t length);
  // Any thread may call these. `out` is [keys, values][kBlock][width].
  void read_head(int64_t head, int64_t block, uint8_t* out);
  void request_head(int64_t head, int64_t block) const;
  void check();

  // Whether this round picked more rows than there are slots, so that its places are not valid.
  bool overflowed(int64_t head) const { return heads_[head].overflowed; }
  // The rows that the latest round picked.
  const std::vector<uint32_t>& recent(int64_t head) const { return heads_[head].recent; }

  void forget_all();
  Traffic traffic() const;

  std::mutex turn;  // Reading changes the working set, so readers take turns.

 private:
  struct alignas(64) Head {
    WorkingSet set;
    std::vector<uint32_t> recent;
    Traffic traffic;
    bool overflowed;
  };

  struct Place {
    const RowFile& file;
    int64_t key, value;
  };

  Place locate(int64_t head, int64_t token) const;
  uint8_t* slot(int64_t head, uint32_t place) const;
  void read_rows(int64_t head, const uint32_t* tokens, const uint32_t* places,
                 const std::vector<int64_t>& wanted);
  void verify(int64_t head, int64_t token, const uint8_t* key);
  bool note(const RowFile& file, Outcome outcome);

  const Index& index_;
  const RowFile& spill_;
  const int64_t row_bytes_, half_bytes_;  // Of one key, and of a head's keys in one block.
  std::vector<Extent> extents_;
  std::vector<Head> heads_;
  int64_t tail_ = -1;  // The block that the first page holds; its extent is out of date.
  std::atomic<int64_t> block_bytes_read_{0};
  std::atomic<const RowFile*> failed_{nullptr};
  Outcome failure_ = 0;
};

}  // namespace foveal
