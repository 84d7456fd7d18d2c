#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace ibwsd {

// Tells whether a thread is one of more busy threads than its process has CPUs.
//
// Such a thread should not spin, which would keep a CPU from one that has work, and should yield
// only if YieldTrials says so. The kernel does not always show this, since a yield seldom leaves
// the thread's cgroup. It goes by the thread's share of the process's waits, so the threads that
// wait rarely do not count against a busy one.
class WaitShare {
 public:
  static constexpr uint32_t kWaitsPerReport = 16;

  // True if this wait is to be followed by on_report().
  bool count_wait() { return ++waits_ % kWaitsPerReport == 0; }
  // `total` is the sum of all the threads' reports, this one included.
  void on_report(uint32_t total, int cpus) {
    const int64_t others = total - std::exchange(last_total_, total) - kWaitsPerReport;
    // Half a thread's worth of slack keeps one thread for each CPU clear of the limit.
    const int64_t limit = kMemory * kWaitsPerReport * (2 * cpus - 1) / 2;
    if (std::exchange(has_reported_, true)) {
      // Threads that poll run in long turns, so a lead of the others must outlast one of those.
      others_ = std::min(others_ - others_ / kMemory + others, 4 * limit);
    }
    is_small_ = others_ > limit;
  }
  bool is_small() const { return is_small_; }

 private:
  static constexpr int64_t kMemory = 16;  // In reports.

  uint32_t waits_ = 0;
  uint32_t last_total_ = 0;
  int64_t others_ = 0;  // The other threads' waits, the older ones fading.
  bool has_reported_ = false;
  bool is_small_ = false;
};

}  // namespace ibwsd
