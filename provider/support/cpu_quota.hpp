#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "provider/support/clock.hpp"

namespace ibwsd {

// A cgroup's limit: its threads may run for `time` in each `period`, and are stopped for the rest.
struct CpuQuota {
  Duration time;
  Duration period;
  // The file that counts the time that they have used. Empty if there is none.
  std::string usage_file;

  double cpus() const {
    return static_cast<double>(time.count()) / static_cast<double>(period.count());
  }

  // The tightest on the cgroups that `membership` names, as /proc/self/cgroup does, and their
  // parents.
  static std::optional<CpuQuota> find(std::string_view membership, const std::string& mount_point);
};

// How much more a cgroup may use before spinning could get it throttled. It reads no clock.
class SpinBudget {
 public:
  SpinBudget() = default;
  // The present period may be nearly used up, as at a program's start, so it begins in debt.
  SpinBudget(const CpuQuota& quota, int cpus, Deadline now, Duration used)
      : time_(quota.time),
        period_(quota.period),
        cpus_(cpus),
        credit_(-quota.time),
        used_(used),
        read_at_(now) {}

  // Takes the cgroup's total so far, and gives the time until that should be read again.
  Duration on_usage(Deadline now, Duration used);
  bool is_for(const CpuQuota& quota) const {
    return time_ == quota.time && period_ == quota.period;
  }
  bool allows_spinning() const { return credit_ > Duration{}; }

 private:
  Duration time_{};
  Duration period_{};
  int cpus_ = 1;
  Duration credit_{};
  Duration used_{};
  Deadline read_at_;
};

// Keeps the process's threads from spinning where that could use up its quota.
class SpinLimiter {
 public:
  // Reads the quota, unless that was done lately. For the service thread.
  static void refresh();
  static bool allows_spinning() {
    return !limited_.load(std::memory_order_relaxed) || has_budget();
  }
  static void forget_after_fork();

 private:
  static bool has_budget();

  static inline constinit std::atomic<bool> limited_ = false;
};

}  // namespace ibwsd
