#pragma once

#include <utility>

#include "provider/stream/sender.hpp"

namespace ibwsd {

// Decides when a sender asks for a ring of another size.
class RingSizer {
 public:
  explicit RingSizer(Sender& sender) : sender_(sender) {}

  // A write has left the ring nearly full, with `unwritten` bytes of it still to go.
  void on_full(const Link& link, size_t unwritten) {
    if (sender_.capacity() < kFreelyGrown) {
      grow(link, std::min(sender_.capacity() + unwritten, kFreelyGrown));
    }
  }
  // For a sender on its link. False if the reader has stopped for long and the ring cannot grow.
  bool tick(const Link& link) {
    const bool unread = std::exchange(consumed_at_tick_, sender_.consumed()) == sender_.consumed();
    stalled_ticks_ = unread && is_cramped() ? stalled_ticks_ + 1 : 0;
    if (stalled_ticks_ == 1) {
      grow(link, 0);
    }
    return stalled_ticks_ != ticks_before_urgent() || sender_.ask_for_room(0, true);
  }
  bool needs_tick() const { return is_cramped() && stalled_ticks_ < ticks_before_urgent(); }
  // A ring that had shrunk is growing again, and a send should wait for that. The second of these
  // is called at every tick, and gives true when the wait is over.
  bool regrowing() const { return regrowing_ticks_ > 0; }
  bool tick_regrowing() { return regrowing() && --regrowing_ticks_ == 0; }

  bool may_shrink() const {
    return sender_.consumed() == sender_.written() && sender_.written() != written_at_shrink_;
  }
  // For an idle stream that may_shrink(). Unless it `may_ask`, this chance is only used up.
  void shrink(bool may_ask) {
    written_at_shrink_ = sender_.written();
    if (may_ask && !sender_.resizing()) {
      growth_refused_ = false;
      sender_.rest();
    }
  }
  void on_ring_switched() { stalled_ticks_ = regrowing_ticks_ = 0; }
  void on_new_link() {
    written_at_shrink_ = UINT64_MAX;
    growth_refused_ = false;
    stalled_ticks_ = 0;
  }

 private:
  // Up to this size a ring grows as soon as it fills; past it, only for a reader that has stopped.
  static constexpr size_t kFreelyGrown = 1 << 20;

  bool is_cramped() const { return !sender_.writable() && sender_.capacity() < kLargestRing; }
  // Few programs count on more room than a large ring has, and many have a reader that pauses.
  int ticks_before_urgent() const { return sender_.capacity() < kFreelyGrown ? 50 : 500; }
  void grow(const Link& link, size_t wanted) {
    constexpr int kLongestRegrowth = 5;
    if (sender_.resizing() || growth_refused_) {
      return;
    }
    growth_refused_ = !sender_.ask_for_room(wanted, false);
    // A program may count on room for a modest write, which a ring that has shrunk lacks.
    if (sender_.resizing() && sender_.capacity() < link.first_ring_size()) {
      regrowing_ticks_ = kLongestRegrowth;
    }
  }

  Sender& sender_;
  uint64_t consumed_at_tick_ = 0;
  uint64_t written_at_shrink_ = UINT64_MAX;
  int stalled_ticks_ = 0;
  int regrowing_ticks_ = 0;
  bool growth_refused_ = false;
};

}  // namespace ibwsd
