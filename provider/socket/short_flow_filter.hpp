#pragma once

#include <atomic>
#include <cstdint>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Traffic, in units of the CPU time that a link saves on one small message.
inline int64_t worth_of(uint64_t messages, uint64_t bytes) {
  constexpr uint64_t kBytesPerMessage = 16 << 10;
  return static_cast<int64_t>(messages + bytes / kBytesPerMessage);
}

// Keeps a process from spending more on links than they save. A link that ends before it has repaid
// its set-up is a loss, and the process may lose only a small share of its time that way. Past
// that, a new connection must first show by its own traffic that it is not as short as those were.
//
// It reads no clock, and is for any thread.
class ShortFlowFilter {
 public:
  // What setting a link up and ending it costs, in the same units.
  static constexpr int64_t kSetUp = 1024;
  // A connection that has done this much loses little by a set-up, even if it ends right after.
  static constexpr int64_t kHighestThreshold = 4 * kSetUp;

  // The worth that a connection must have had on the kernel before it may ask for a link.
  int64_t threshold(Deadline now) const {
    return now < in_debt_until_.load(std::memory_order_relaxed)
               ? threshold_.load(std::memory_order_relaxed)
               : 0;
  }

  // For a connection that asked for a link, when it ends: its worth in all, and that on links.
  void on_closed(Deadline now, int64_t worth, int64_t repaid) {
    account(now, worth, std::max(kSetUp - repaid, -kMostCredit));
  }
  // For one that was not held back and never asked. Its calls have taken the long way for nothing.
  void on_closed_on_kernel(Deadline now, int64_t worth) {
    constexpr int64_t kSearchForPeer = 32;
    if (worth < kHighestThreshold) {
      account(now, worth, kSearchForPeer + worth);
    }
  }

 private:
  void account(Deadline now, int64_t worth, int64_t loss) {
    const int64_t before = threshold(now);
    // The account is kept as the time at which the allowance will have covered all losses.
    const Deadline covered =
        std::max(in_debt_until_.load(std::memory_order_relaxed), now - kMostCredit * kAllowance);
    in_debt_until_.store(std::min(covered + loss * kAllowance, now + kLongestDebt),
                         std::memory_order_relaxed);
    if (loss > 0) {
      threshold_.store(std::clamp(std::max(before, 2 * worth), kLowestThreshold, kHighestThreshold),
                       std::memory_order_relaxed);
    }
  }

  // The process may lose one unit, which is about two microseconds, in this time.
  static constexpr Duration kAllowance = std::chrono::milliseconds(1);
  static constexpr int64_t kLowestThreshold = 64;
  static constexpr int64_t kMostCredit = 4 * kSetUp;
  static constexpr Duration kLongestDebt = std::chrono::minutes(1);

  // An update that is lost in a race does no harm.
  std::atomic<Deadline> in_debt_until_{Deadline::min()};
  std::atomic<int64_t> threshold_ = 0;
};

inline constinit ShortFlowFilter short_flows;

}  // namespace ibwsd
