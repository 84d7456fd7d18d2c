#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "provider/stream/sender.hpp"

namespace ibwsd {

// Decides when a sender's ring changes its size.
class RingSizer {
 public:
  explicit RingSizer(Sender& sender) : sender_(sender) {}

  // For a write of `size` bytes that would leave the socket unwritable.
  void make_room(const Link& link, size_t size, bool may_wait) {
    const bool reader_is_idle =
        sender_.written_since_credit() + std::min(size, sender_.room()) >= sender_.depth() / 4 * 3;
    const size_t wanted = (sender_.unread() + std::min(size, kLargestRing)) / 3 * 4;
    grow(link, wanted, reader_is_idle && !may_wait ? kLargestRing : kFreelyGrown);
  }

  // For a sender on its link. False if the reader has stopped for long and the ring cannot grow.
  bool tick(const Link& link) {
    const bool unread = std::exchange(consumed_at_tick_, sender_.consumed()) == sender_.consumed();
    stalled_ticks_ = unread && (ring_is_short() || window_is_short()) ? stalled_ticks_ + 1 : 0;
    const bool urgent = stalled_ticks_ == ticks_before_urgent();
    if (urgent) {
      growth_refused_ = false;
      sender_.ask_for_window(true);
    }
    if ((stalled_ticks_ == 1 || urgent) && ring_is_short()) {
      grow(link, 0, kLargestRing);
    }
    return !urgent || !growth_refused_;
  }
  bool needs_tick() const {
    return (ring_is_short() || window_is_short()) && stalled_ticks_ < ticks_before_urgent();
  }

  bool may_shrink() const {
    return sender_.unread() == 0 && sender_.written() != written_at_shrink_;
  }
  // For an idle stream that may_shrink(). Unless it `may_ask`, this chance is only used up.
  void shrink(bool may_ask) {
    written_at_shrink_ = sender_.written();
    if (may_ask) {
      growth_refused_ = false;
      sender_.rest();
    }
  }

  void on_ring_switched() { stalled_ticks_ = 0; }
  void on_new_link() {
    written_at_shrink_ = UINT64_MAX;
    growth_refused_ = false;
    stalled_ticks_ = 0;
  }

 private:
  // A larger ring than this slows a busy stream down, so it is only for a reader that has stopped.
  static constexpr size_t kFreelyGrown = 1 << 20;

  bool ring_is_short() const { return !sender_.writable() && sender_.capacity() < sender_.limit(); }
  bool window_is_short() const { return sender_.unread() > sender_.window(); }
  // Few programs count on more room than a large ring has, and many have a reader that pauses.
  int ticks_before_urgent() const { return sender_.window() < kFreelyGrown ? 50 : 500; }

  void grow(const Link& link, size_t wanted, size_t most) {
    const size_t capacity = sender_.capacity();
    if (growth_refused_ || capacity >= std::min(most, sender_.limit())) {
      return;
    }
    most = link.under_memory_pressure() ? kLargestRingUnderPressure : most;
    const size_t size =
        std::bit_ceil(std::min({std::max(4 * capacity, wanted), most, sender_.limit()}));
    if (size > capacity) {
      growth_refused_ = !sender_.grow(size);
      stalled_ticks_ = growth_refused_ ? stalled_ticks_ : 0;
    }
  }

  Sender& sender_;
  uint64_t consumed_at_tick_ = 0;
  uint64_t written_at_shrink_ = UINT64_MAX;
  int stalled_ticks_ = 0;
  bool growth_refused_ = false;
};

}  // namespace ibwsd
