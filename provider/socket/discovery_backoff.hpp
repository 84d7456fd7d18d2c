#pragma once

#include "provider/support/clock.hpp"

namespace ibwsd {

// Spaces out a socket's looks for its peer on this host, and says when they are used up.
class DiscoveryBackoff {
 public:
  void open(Deadline first_look) {
    due_ = first_look;
    looks_ = 0;
    follows_traffic_from_ = kRareFrom;
  }
  void close() { due_ = kNever; }
  bool is_open() const { return due_ != kNever; }
  Deadline due() const { return due_; }
  int looks() const { return looks_; }
  // The early looks take about 250 ms, which is enough for a peer that sets up at once. All of them
  // take 8 s or more.
  bool has_early_looks_left() const { return looks_ < kEarlyLooks; }
  bool has_looks_left() const { return looks_ < kMostLooks; }
  // Whether a timer is to take one round of looks, for a peer that has left its link.
  void await_return(bool awaits) { awaits_return_ = awaits; }
  bool awaits_return() const { return awaits_return_; }
  // A set-up that goes well is spared the search for the peer's refusal. A server needs the answer
  // only before it gives up.
  bool client_seeks_refusal() const { return looks_ > 2; }
  bool server_seeks_refusal() const { return looks_ > kEarlyLooks; }
  void put_off(Deadline until) { due_ = std::max(due_, until); }
  // Between looks that have become rare, one more is due whenever the traffic has doubled.
  bool has_outgrown(int64_t worth) const {
    return looks_ >= follows_traffic_from_ && worth > 2 * worth_seen_;
  }
  // That is to hold from the first message on.
  void expect_peer() { follows_traffic_from_ = 0; }
  int64_t worth_seen() const { return worth_seen_; }
  void see_worth(int64_t worth) { worth_seen_ = worth; }
  void count_look(Deadline now) {
    due_ = now + kFirstPause * (1 << std::min(looks_++, kMostDoublings));
    // The timer's looks must not use up those of a program that is idle meanwhile.
    if (awaits_return_ && !has_looks_left()) {
      awaits_return_ = false;
      open(now);
    }
  }

 private:
  static constexpr Duration kFirstPause = std::chrono::milliseconds(2);
  static constexpr int kRareFrom = 6;
  static constexpr int kEarlyLooks = 7;
  static constexpr int kMostLooks = 12;
  static constexpr int kMostDoublings = 11;

  Deadline due_ = kNever;
  int16_t follows_traffic_from_ = kRareFrom;
  bool awaits_return_ = false;
  int looks_ = 0;
  int64_t worth_seen_ = 0;  // At the last look.
};

}  // namespace ibwsd
