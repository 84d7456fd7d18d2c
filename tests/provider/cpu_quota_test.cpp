#include "provider/support/cpu_quota.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace ibwsd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

class Cgroups : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }
  void write(const std::string& file, const char* text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + file).parent_path());
    std::ofstream(root_ + file) << text << '\n';
  }

  std::string root_ = testing::TempDir() + "ibwsd-cgroups-" + std::to_string(getpid());
};

TEST_F(Cgroups, TheTightestParentCounts) {
  write("/pods/cpu.max", "400000 100000");
  write("/pods/pod/cpu.max", "25000 50000");
  write("/pods/pod/container/cpu.max", "max 100000");
  const auto quota = CpuQuota::find("0::/pods/pod/container\n", root_);
  ASSERT_TRUE(quota);
  EXPECT_EQ(quota->cpus(), 0.5);
  EXPECT_EQ(quota->usage_file, root_ + "/pods/pod/cpu.stat");
  EXPECT_FALSE(CpuQuota::find("0::/elsewhere\n", root_));
}

TEST_F(Cgroups, AContainersOwnIsAtTheMountPointInVersion1) {
  write("/cpu/cpu.cfs_quota_us", "150000");
  write("/cpu/cpu.cfs_period_us", "100000");
  const auto quota = CpuQuota::find("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/\n", root_);
  ASSERT_TRUE(quota);
  EXPECT_EQ(quota->cpus(), 1.5);
  EXPECT_EQ(quota->usage_file, root_ + "/cpuacct/cpuacct.usage");
  write("/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_FALSE(CpuQuota::find("2:cpu,cpuacct:/\n", root_));
}

struct Usage {
  Duration most_in_a_period{};
  Duration spun{};
};

// A cgroup works on `busy` CPUs, and spins on all the others whenever it may.
Usage run(const CpuQuota& quota, int cpus, double busy) {
  constexpr Duration kStep = microseconds(50);
  Deadline now;
  Deadline next_reading;
  Duration used{};
  SpinBudget budget(quota, cpus, now, used);
  Usage usage;
  for (int period = 0; period < 20; ++period) {
    const Duration before = used;
    for (const Deadline end = now + quota.period; now < end; now += kStep) {
      next_reading = now >= next_reading ? now + budget.on_usage(now, used) : next_reading;
      const auto work = std::chrono::duration_cast<Duration>(busy * kStep);
      used += budget.allows_spinning() ? cpus * kStep : work;
      usage.spun += budget.allows_spinning() ? cpus * kStep - work : Duration{};
    }
    usage.most_in_a_period = std::max(usage.most_in_a_period, used - before);
  }
  return usage;
}

TEST(SpinBudget, NeverTakesAPeriodOverItsQuota) {
  for (const auto& [cpus, time] : {std::pair{2, 10}, {2, 50}, {2, 150}, {64, 200}, {64, 1600}}) {
    const CpuQuota quota{milliseconds(time), milliseconds(100)};
    for (const double load : {0.0, 0.3, 0.6}) {
      const Usage usage = run(quota, cpus, load * quota.cpus());
      EXPECT_LT(usage.most_in_a_period, quota.time) << cpus << " " << time << " " << load;
      EXPECT_GT(usage.spun, Duration{});
    }
    EXPECT_EQ(run(quota, cpus, 0.8 * quota.cpus()).spun, Duration{});
  }
}

}  // namespace
}  // namespace ibwsd
