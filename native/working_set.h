// Which rows are in memory, and in which slots. All of a layer's heads share the slots, since one
// may pick fifty times the rows of the next.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace foveal {

// A hash table with a clock. Each slot has a small count, so that a row that many queries want
// outlasts several that one did.
class WorkingSet {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;
  static constexpr int64_t kBytesPerSlot = 24;

  explicit WorkingSet(int64_t slots) : buckets_(slots, kNone), slots_(slots) {}

  // Until the next round, no row that is found or placed is evicted.
  void start_round() {
    for (const uint32_t slot : pinned_) slots_[slot].pinned = false;
    pinned_.clear();
  }

  bool holds(uint64_t row) { return *link_to(row) != kNone; }

  uint32_t find(uint64_t row) {
    const uint32_t slot = *link_to(row);
    if (slot != kNone && !slots_[slot].pinned) {
      slots_[slot].heat = std::min<uint8_t>(slots_[slot].heat + 1, kMaxHeat);
      pin(slot);
    }
    return slot;
  }

  // A slot for a row that is not held, or kNone if this round has taken them all.
  uint32_t place(uint64_t row) {
    if (pinned_.size() == slots_.size()) return kNone;
    for (;;) {
      if (++hand_ >= slots_.size()) hand_ = 0;
      Slot& slot = slots_[hand_];
      if (slot.pinned) continue;
      if (slot.heat == 0) break;
      --slot.heat;
    }
    if (slots_[hand_].used) forget(slots_[hand_].row);
    slots_[hand_] = {row, kNone, 0, true, false};
    *link_to(row) = hand_;
    pin(hand_);
    return hand_;
  }

  void forget(uint64_t row) {
    uint32_t* link = link_to(row);
    if (*link == kNone) return;
    Slot& slot = slots_[*link];
    *link = slot.next;
    slot.used = false, slot.heat = 0;
  }

  void forget_all() {
    std::fill(buckets_.begin(), buckets_.end(), kNone);
    std::fill(slots_.begin(), slots_.end(), Slot{});
    pinned_.clear();
  }

 private:
  static constexpr uint8_t kMaxHeat = 3;

  struct Slot {
    uint64_t row;
    uint32_t next;
    uint8_t heat;
    bool used, pinned;
  };
  static_assert(sizeof(Slot) + 2 * sizeof(uint32_t) == kBytesPerSlot);

  // What points to the row's slot, or ends its chain.
  uint32_t* link_to(uint64_t row) {
    uint32_t* link = &buckets_[(row * 0x9E3779B97F4A7C15 >> 32) * buckets_.size() >> 32];
    while (*link != kNone && slots_[*link].row != row) link = &slots_[*link].next;
    return link;
  }

  void pin(uint32_t slot) {
    slots_[slot].pinned = true;
    pinned_.push_back(slot);
  }

  std::vector<uint32_t> buckets_, pinned_;
  std::vector<Slot> slots_;
  uint32_t hand_ = kNone;
};

}  // namespace foveal
