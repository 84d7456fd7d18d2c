#pragma once

#include <optional>
#include <utility>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Tells a peer that is gone from one whose port is just coming up. Its kernel refuses requests
// alike in both cases, so only a refusal in every round for a long time shows the first.
class RefusalStreak {
 public:
  static constexpr Duration kLongest = std::chrono::seconds(30);

  void start_round() { before_round_ = std::exchange(since_, std::nullopt); }
  // Returns whether the peer is gone.
  bool on_refused(Deadline now) {
    since_ = before_round_.value_or(now);
    return now - *since_ >= kLongest;
  }
  void on_connected() { since_.reset(); }

 private:
  std::optional<Deadline> since_;  // Set once this round has had a refusal.
  std::optional<Deadline> before_round_;
};

}  // namespace ibwsd
