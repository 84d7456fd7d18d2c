#pragma once

#include "provider/support/clock.hpp"

namespace ibwsd {

// Spaces out a socket's looks for its peer on this host.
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
  }

 private:
  static constexpr Duration kFirstPause = std::chrono::milliseconds(2);
  static constexpr int kRareFrom = 6;
  static constexpr int kMostDoublings = 11;

  Deadline due_ = kNever;
  int looks_ = 0;
  int follows_traffic_from_ = kRareFrom;
  int64_t worth_seen_ = 0;  // At the last look.
};

}  // namespace ibwsd
