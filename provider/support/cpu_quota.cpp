#include "provider/support/cpu_quota.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "provider/support/cancellation.hpp"
#include "provider/support/log.hpp"
#include "provider/support/mutex.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/proc_files.hpp"
#include "provider/support/text.hpp"

namespace ibwsd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

int64_t number_in(std::string_view text) {
  return whole_number(trimmed(text), 10).value_or(0);
}

// cgroup v2 has "QUOTA PERIOD" or "max PERIOD" in one file. Version 1 has two, and may keep the
// count in a hierarchy of its own.
std::optional<CpuQuota> quota_of(const std::string& mount_point, std::string_view group, bool v2) {
  const auto read = [&](const char* file) {
    return read_proc_file(concat(mount_point, v2 ? "" : "/cpu", group, "/", file));
  };
  const std::string text =
      v2 ? read("cpu.max") : concat(read("cpu.cfs_quota_us"), " ", read("cpu.cfs_period_us"));
  std::string_view rest = text;
  const microseconds time(number_in(take_until(rest, ' ')));
  const microseconds period(number_in(rest));
  if (time.count() <= 0 || period.count() <= 0) {
    return std::nullopt;
  }
  return CpuQuota{time, period,
                  v2 ? concat(mount_point, group, "/cpu.stat")
                     : concat(mount_point, "/cpuacct", group, "/cpuacct.usage")};
}

// The first line is "usage_usec N" in cgroup v2, and nanoseconds in version 1.
std::optional<Duration> read_usage(int file) {
  const NoCancellation no_cancellation;
  std::array<char, 64> bytes{};
  std::string_view text(bytes.data(),
                        std::max<ssize_t>(pread(file, bytes.data(), bytes.size(), 0), 0));
  std::string_view line = take_until(text, '\n');
  const bool v2 = line.starts_with("usage_usec ");
  if (v2) {
    take_until(line, ' ');
  }
  const auto count = whole_number(line, 10);
  return count ? std::optional(Duration(*count * (v2 ? 1000 : 1))) : std::nullopt;
}

struct Limiter {
  Mutex mutex{LockRank::kSpinBudget};
  int usage_file GUARDED_BY(mutex) = -1;
  SpinBudget budget GUARDED_BY(mutex);
  std::atomic<bool> allows = false;
  std::atomic<Deadline> next_reading{};
  Deadline next_refresh;
};

constinit Limiter limiter;

}  // namespace

// Each line is "ID:CONTROLLERS:PATH". In a container the mount point may be the process's own
// group, whatever the path says, and the walk to the root covers that.
std::optional<CpuQuota> CpuQuota::find(std::string_view membership,
                                       const std::string& mount_point) {
  std::optional<CpuQuota> tightest;
  while (!membership.empty()) {
    std::string_view group = take_until(membership, '\n');
    take_until(group, ':');
    const std::string controllers = concat(",", take_until(group, ':'), ",");
    const bool v2 = controllers == ",,";
    for (bool more = v2 || controllers.find(",cpu,") != std::string::npos; more;) {
      auto quota = quota_of(mount_point, group, v2);
      if (quota && (!tightest || quota->cpus() < tightest->cpus())) {
        tightest = std::move(quota);
      }
      const size_t slash = group.rfind('/');
      more = slash != std::string_view::npos;
      group = group.substr(0, slash);
    }
  }
  return tightest;
}

// Within one period the group may use its steady share and its saved credit, and a little more
// before the next reading. Together they stay under the quota.
Duration SpinBudget::on_usage(Deadline now, Duration used) {
  constexpr double kSteadyShare = 0.7;
  const Duration most_credit = time_ / 8;
  const double periods =
      std::chrono::duration<double>(now - std::exchange(read_at_, now)) / period_;
  const auto earned = std::chrono::duration_cast<Duration>(periods * kSteadyShare * time_);
  credit_ = std::clamp(credit_ + earned - (used - std::exchange(used_, used)), -time_, most_credit);
  return std::clamp<Duration>(std::chrono::abs(credit_) / cpus_, microseconds(250),
                              milliseconds(10));
}

void SpinLimiter::refresh() {
  const Deadline now = Clock::now();
  if (now < limiter.next_refresh || descriptors_are_scarce()) {
    return;
  }
  limiter.next_refresh = now + std::chrono::seconds(10);
  const auto quota = CpuQuota::find(read_proc_file("/proc/self/cgroup"), "/sys/fs/cgroup");
  const auto cpus = quota ? static_cast<int>(sysconf(_SC_NPROCESSORS_CONF)) : 0;
  const bool binds = quota && quota->cpus() < cpus;
  PrivateFd usage(binds ? open(quota->usage_file.c_str(), O_RDONLY | O_CLOEXEC) : -1);
  const Guard guard(limiter.mutex);
  const PrivateFd former(std::exchange(limiter.usage_file, usage.release()));
  if (binds && !(limited_ && limiter.budget.is_for(*quota))) {
    limiter.budget = {*quota, cpus, now, read_usage(limiter.usage_file).value_or(Duration{})};
  }
  limited_ = binds;
}

// With no count of the usage, nobody spins.
bool SpinLimiter::has_budget() {
  const Deadline now = Clock::now();
  if (now >= limiter.next_reading.load(std::memory_order_relaxed) && limiter.mutex.try_lock()) {
    const Lock lock(limiter.mutex, std::adopt_lock);
    const auto used = read_usage(limiter.usage_file);
    limiter.next_reading = now + (used ? limiter.budget.on_usage(now, *used) : milliseconds(1000));
    limiter.allows = used && limiter.budget.allows_spinning();
  }
  return limiter.allows.load(std::memory_order_relaxed);
}

void SpinLimiter::forget_after_fork() NO_THREAD_SAFETY_ANALYSIS {
  limiter.mutex.reset();
  limiter.usage_file = -1;
  limiter.budget = {};
  limiter.next_refresh = {};
  limiter.next_reading = Deadline();
}

}  // namespace ibwsd
