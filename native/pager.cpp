#include "pager.h"

#include <algorithm>
#include <cstring>

#include "row_checksums.h"

namespace foveal {
namespace {

uint64_t row_of(int64_t head, uint64_t token) { return uint64_t(head) << 32 | token; }

}  // namespace

Pager::Pager(Index& index, int64_t blocks, int64_t pages, const RowFile& spill, uint32_t* checksums)
    : index_(index),
      spill_(spill),
      checksums_(checksums),
      owner_(os::process_id()),
      row_bytes_(index.width * element_bytes(index.storage)),
      half_bytes_(kBlock * row_bytes_),
      extents_(blocks),
      heads_(index.batch * index.kv_heads),
      set_((pages - 1) * heads_.size() * kBlock) {
  index.pager = this;
}

void Pager::check_owner() const {
  if (os::process_id() != owner_) {
    throw RowsError(
        "a cache under a memory budget cannot be used after a fork, since both processes would "
        "write one file; save it, and load it in the new process");
  }
}

void Pager::map_block(int64_t block, const Extent& extent) {
  const bool replaces = extents_[block].file;
  extents_[block] = extent;
  if (tail_ == block) tail_ = -1;
  if (!replaces) return;
  for (size_t head = 0; head < heads_.size(); ++head) {
    for (int i = 0; i < kBlock; ++i) set_.forget(row_of(head, block * kBlock + i));
  }
}

void Pager::write_block(int64_t block, const uint8_t* page) {
  check_owner();
  const int64_t bytes = heads_.size() * 2 * half_bytes_, start = block * bytes;
  if (const Outcome failure = write_at(spill_, start, bytes, page)) {
    throw_failure(spill_, failure, "write");
  }
  for (size_t head = 0; head < heads_.size(); ++head) {
    const uint8_t* keys = page + head * 2 * half_bytes_;
    row_checksums(keys, keys + half_bytes_, kBlock, row_bytes_, checksum_of(head, block * kBlock));
  }
  map_block(block, {&spill_, start, start + half_bytes_, 2 * half_bytes_});
}

void Pager::read_block(int64_t block, uint8_t* page) {
  check_owner();
  const std::lock_guard lock(turn);
  for (size_t head = 0; head < heads_.size(); ++head) {
    read_head(head, block, page + head * 2 * half_bytes_);
  }
  check();
}

void Pager::open_tail(int64_t length) {
  if (tail_ == length / kBlock) return;
  tail_ = -1;  // What it held lies past the end.
  if (length % kBlock) read_block(length / kBlock, index_.pages[0]);
  tail_ = length / kBlock;
}

void Pager::inherit(const Pager& other, int64_t blocks) {
  other.check_owner();
  std::copy_n(other.extents_.begin(), blocks, extents_.begin());
  tail_ = other.tail_;
  std::memcpy(index_.pages[0], other.index_.pages[0], heads_.size() * 2 * half_bytes_);
  heads_[0].traffic = other.traffic();
}

void Pager::start_round() {
  set_.start_round();
  for (Head& head : heads_) head.recent.clear(), head.overflowed = false;
}

void Pager::fetch(int64_t number, const uint32_t* tokens, int64_t count, uint32_t* places) {
  Head& head = heads_[number];
  std::vector<int64_t>& wanted = head.wanted;
  wanted.clear();
  for (int64_t i = 0; i < count; ++i) {
    places[i] = tokens[i] % kBlock;  // Right for the unfinished block, and harmless on overflow.
    if (tokens[i] / kBlock == tail_) continue;
    head.recent.push_back(tokens[i]);
    wanted.push_back(i);
  }
  if (wanted.empty()) return;
  assign(number, tokens, places, wanted);
  for (const int64_t i : wanted) {
    const bool ahead = std::binary_search(head.requested.begin(), head.requested.end(), tokens[i]);
    ++(ahead ? head.traffic.requested : head.traffic.missed);
  }
  read_rows(number, tokens, places, wanted);
  head.traffic.bytes_read += wanted.size() * 2 * row_bytes_;
}

// Gives the wanted rows their places, and leaves in `wanted` those that must be read.
void Pager::assign(int64_t head, const uint32_t* tokens, uint32_t* places,
                   std::vector<int64_t>& wanted) {
  const std::lock_guard lock(set_lock_);
  const auto take = [&](int64_t i, uint32_t slot) {
    if (slot != WorkingSet::kNone) places[i] = slot + (heads_.size() - head) * kBlock;
    return slot != WorkingSet::kNone;
  };
  // Rows that are held are pinned first, so that placing the others cannot evict them.
  size_t missing = 0;
  for (const int64_t i : wanted) {
    if (!take(i, set_.find(row_of(head, tokens[i])))) wanted[missing++] = i;
  }
  heads_[head].traffic.held += wanted.size() - missing;
  size_t placed = 0;
  while (placed < missing && take(wanted[placed], set_.place(row_of(head, tokens[wanted[placed]]))))
    ++placed;
  heads_[head].overflowed |= placed < missing;
  wanted.resize(placed);
}

// Every row that is not in the page cache is requested before any is waited for.
void Pager::read_rows(int64_t head, const uint32_t* tokens, const uint32_t* places,
                      const std::vector<int64_t>& wanted) {
  std::vector<int64_t>& late = heads_[head].late;
  late.clear();
  for (const int64_t i : wanted) {
    const Place at = locate(head, tokens[i]);
    uint8_t* key = slot(head, places[i]);
    const bool has_key = read_or_request(at.file, at.key, row_bytes_, key);
    if (read_or_request(at.file, at.value, row_bytes_, key + half_bytes_) && has_key) continue;
    late.push_back(i);
  }
  for (const int64_t i : late) {
    const Place at = locate(head, tokens[i]);
    uint8_t* key = slot(head, places[i]);
    if (!note(at.file, read_at(at.file, at.key, row_bytes_, key))) break;
    if (!note(at.file, read_at(at.file, at.value, row_bytes_, key + half_bytes_))) break;
  }
  for (const int64_t i : wanted) verify(head, tokens[i], slot(head, places[i]));
}

void Pager::request_rows(int64_t number, const std::vector<uint32_t>& tokens, int64_t length) {
  Head& head = heads_[number];
  head.requested.clear();
  for (const uint32_t token : tokens) {
    if (token / kBlock >= length / kBlock || set_.holds(row_of(number, token))) continue;
    const Place at = locate(number, token);
    request(at.file, at.key, row_bytes_);
    request(at.file, at.value, row_bytes_);
    head.requested.push_back(token);
  }
  std::sort(head.requested.begin(), head.requested.end());
  head.traffic.requests += head.requested.size();
}

void Pager::read_head(int64_t head, int64_t block, uint8_t* out) {
  if (block == tail_) {
    std::memcpy(out, slot(head, 0), 2 * half_bytes_);
    return;
  }
  const Place at = locate(head, block * kBlock);
  block_bytes_read_ += 2 * half_bytes_;
  if (!note(at.file, read_at(at.file, at.key, half_bytes_, out))) return;
  if (!note(at.file, read_at(at.file, at.value, half_bytes_, out + half_bytes_))) return;
  for (int i = 0; i < kBlock; ++i) verify(head, block * kBlock + i, out + i * row_bytes_);
}

void Pager::request_head(int64_t head, int64_t block) const {
  if (block == tail_) return;
  const Place at = locate(head, block * kBlock);
  request(at.file, at.key, half_bytes_);
  request(at.file, at.value, half_bytes_);
}

uint32_t* Pager::checksum_of(int64_t head, int64_t token) const {
  return checksums_ + (token / kBlock * heads_.size() + head) * kBlock + token % kBlock;
}

void Pager::verify(int64_t head, int64_t token, const uint8_t* key) {
  if (row_checksum(key, key + half_bytes_, row_bytes_) != *checksum_of(head, token)) {
    note(*extents_[token / kBlock].file, kAltered);
  }
}

bool Pager::note(const RowFile& file, Outcome outcome) {
  const RowFile* none = nullptr;
  if (outcome && failed_.compare_exchange_strong(none, &file)) failure_ = outcome;
  return !outcome;
}

void Pager::check() {
  for (Head& head : heads_) head.requested.clear();
  if (const RowFile* file = failed_.exchange(nullptr)) {
    forget_all();  // Some slots were never filled.
    throw_failure(*file, failure_, "read");
  }
}

Traffic Pager::traffic() const {
  Traffic total{0, 0, 0, 0, block_bytes_read_};
  for (const Head& head : heads_) {
    total.held += head.traffic.held;
    total.requested += head.traffic.requested;
    total.missed += head.traffic.missed;
    total.requests += head.traffic.requests;
    total.bytes_read += head.traffic.bytes_read;
  }
  return total;
}

Pager::Place Pager::locate(int64_t head, int64_t token) const {
  const Extent& extent = extents_[token / kBlock];
  const int64_t offset = head * extent.head_stride + token % kBlock * row_bytes_;
  return {*extent.file, extent.keys + offset, extent.values + offset};
}

uint8_t* Pager::slot(int64_t head, uint32_t place) const {
  return index_.pages[place / kBlock] + head * 2 * half_bytes_ + place % kBlock * row_bytes_;
}

void fetch_rows(const Index& index, int64_t head, const uint32_t* tokens, int64_t count,
                uint32_t* places) {
  index.pager->fetch(head, tokens, count, places);
}

}  // namespace foveal
