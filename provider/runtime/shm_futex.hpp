#pragma once

#include "provider/support/futex.hpp"

namespace ibwsd {

// Lets threads that wait for one shared-memory link sleep until its next event, at one system call
// for each end.
//
// It lies in the link's memory, where the peer can lose a wake-up on purpose, so a sleep has a
// limit.
class ShmFutex {
 public:
  static constexpr Duration kLongestSleep = std::chrono::minutes(1);
  using Ticket = uint32_t;

  // ---- For the end that sleeps.
  // Look for events after this, and before sleep().
  Ticket announce() { return word_.fetch_or(kAnnounced) | kAnnounced; }
  // Returns at once if there has been a wake-up since the ticket. False if a signal ended it.
  bool sleep(Ticket ticket, Duration longest) { return futex_wait(word_, ticket, longest); }
  // False once a wake-up is on its way to all who had announced themselves.
  bool has_sleepers() const { return (word_.load() & kAnnounced) != 0; }
  // Safe in a signal handler. It does not go by kAnnounced: the peer may have cleared that, and
  // been killed before its system call.
  void wake() {
    word_ += 2 * kAnnounced;
    futex_wake_all(&word_);
  }

  // ---- For the peer.
  // Call when an event is in the queue. Gives the word to wake, or null.
  std::atomic<uint32_t>* void_tickets() {
    // The carry clears the bit. Whoever changed the word first has woken the sleepers.
    uint32_t word = word_.load();
    const bool due = (word & kAnnounced) != 0 && word_.compare_exchange_strong(word, word + 1);
    return due ? &word_ : nullptr;
  }

 private:
  static constexpr uint32_t kAnnounced = 1;  // The bits above it count wake-ups.

  std::atomic<uint32_t> word_;
};

}  // namespace ibwsd
