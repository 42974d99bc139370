// Which of one head's rows are in memory, and in which slots.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "layout.h"

namespace foveal {

// A clock with a small count for each slot, so that a row that many queries want outlasts several
// that one did. Slots below kBlock belong to the unfinished block, and 0 here means none.
class WorkingSet {
 public:
  static constexpr int64_t kMaxSlots = 1 << 16;

  WorkingSet(int64_t tokens, int64_t slots) : slot_of_(tokens), slots_(slots) {}

  static int64_t bytes(int64_t tokens, int64_t slots) {
    return tokens * sizeof(uint16_t) + slots * sizeof(Slot);
  }

  // Until the next round, no row that is found or placed is evicted.
  void start_round() { ++round_, pinned_ = 0; }

  bool holds(uint32_t token) const { return slot_of_[token] >= kBlock; }

  uint32_t find(uint32_t token) {
    if (!holds(token)) return 0;
    Slot& slot = slots_[slot_of_[token]];
    if (slot.round != round_) {
      slot.round = round_, ++pinned_;
      slot.heat = std::min<uint8_t>(slot.heat + 1, kMaxHeat);
    }
    return slot_of_[token];
  }

  // A slot for a row that is not held, or 0 if this round has taken them all.
  uint32_t place(uint32_t token) {
    if (pinned_ + kBlock == slots_.size()) return 0;
    for (;;) {
      if (++hand_ == slots_.size()) hand_ = kBlock;
      Slot& slot = slots_[hand_];
      if (slot.round == round_) continue;
      if (slot.heat == 0) break;
      --slot.heat;
    }
    if (slot_of_[slots_[hand_].token] == hand_) slot_of_[slots_[hand_].token] = 0;
    slots_[hand_] = {round_, token, 0};
    ++pinned_;
    return slot_of_[token] = uint16_t(hand_);
  }

  void forget(int64_t first, int64_t count) { std::fill_n(slot_of_.begin() + first, count, 0); }

  // Marks a row that is not held as requested ahead of need.
  void mark(uint32_t token) { slot_of_[token] = 1; }
  bool is_marked(uint32_t token) const { return slot_of_[token] == 1; }

 private:
  static constexpr uint8_t kMaxHeat = 7;

  struct Slot {
    uint64_t round;
    uint32_t token;
    uint8_t heat;
  };

  std::vector<uint16_t> slot_of_;
  std::vector<Slot> slots_;
  uint64_t round_ = 1;
  size_t hand_ = kBlock - 1, pinned_ = 0;
};

}  // namespace foveal
