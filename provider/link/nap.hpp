#pragma once

#include "provider/support/futex.hpp"

namespace ibwsd {

// Lets threads that wait for one shared-memory link sleep until its next event, at one system call
// for each end. The channel's bell takes six.
//
// It lies in the link's memory, where the peer can lose a wake-up on purpose, so a nap is short.
class Nap {
 public:
  static constexpr Duration kLongest = std::chrono::milliseconds(10);
  using Ticket = uint32_t;

  // ---- For the end that sleeps.
  // False if the peer's release does not wake nappers, and once the link has ended.
  bool attended() const { return attended_.load() != 0; }
  // Look for events after this, and before sleep().
  Ticket announce() { return word_.fetch_or(kAnnounced) | kAnnounced; }
  // Returns at once if there has been a wake-up since the ticket. False if a signal ended it.
  bool sleep(Ticket ticket, Duration longest) { return futex_wait(word_, ticket, longest); }
  // Safe in a signal handler. It does not go by kAnnounced: the peer may have cleared that, and
  // been killed before its system call.
  void wake() {
    word_ += 2 * kAnnounced;
    futex_wake_all(word_);
  }
  void end() {
    attended_ = 0;
    wake();
  }

  // ---- For the peer.
  void attend() { attended_ = 1; }
  // Call when an event is in the queue.
  void on_posted() {
    if (uint32_t word = word_.load(); (word & kAnnounced) != 0) [[unlikely]] {
      // The carry clears the bit and voids the tickets. Whoever changed the word first has woken.
      if (word_.compare_exchange_strong(word, word + kAnnounced)) {
        futex_wake_all(word_);
      }
    }
  }

 private:
  static constexpr uint32_t kAnnounced = 1;  // The bits above it count wake-ups.

  std::atomic<uint32_t> attended_;
  std::atomic<uint32_t> word_;
};

}  // namespace ibwsd
