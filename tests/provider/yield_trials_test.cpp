#include "provider/runtime/yield_trials.hpp"

#include <gtest/gtest.h>

#include <random>

namespace ibwsd {
namespace {

// A process that has so many events in a slot, by its way of waiting, give or take a tenth.
struct BusyProcess {
  // Gives the share of the slots in which it yielded.
  double run(int slots, double sleeping, double yielding) {
    int yielded = 0;
    for (int slot = 0; slot < slots; ++slot) {
      const Deadline next = trials.on_slot(now, static_cast<int64_t>(events));
      EXPECT_EQ(next, now + YieldTrials::kSlot);
      now = next;
      yielded += trials.yields() ? 1 : 0;
      events += (trials.yields() ? yielding : sleeping) * chance(random);
    }
    return static_cast<double>(yielded) / slots;
  }

  YieldTrials trials;
  Deadline now{YieldTrials::kSlot * 1000};
  double events = 0;
  std::mt19937 random;
  std::uniform_real_distribution<double> chance{0.9, 1.1};
};

TEST(YieldTrials, YieldsSoonAndNearlyAlwaysIfThatGains) {
  BusyProcess process;
  EXPECT_GT(process.run(20, 1000, 1500), 0.4);
  EXPECT_GT(process.run(2000, 1000, 1500), 0.98);
}

TEST(YieldTrials, HardlyYieldsIfThatLoses) {
  EXPECT_LT(BusyProcess().run(2000, 1000, 700), 0.01);
}

TEST(YieldTrials, APacedLoadMostlySleeps) {
  EXPECT_LT(BusyProcess().run(20'000, 200, 200), 0.1);
}

TEST(YieldTrials, ALightLoadNeverYields) {
  EXPECT_EQ(BusyProcess().run(2000, 100, 200), 0);
}

TEST(YieldTrials, StopsSoonWhenAThreadThatOnlyComputesComes) {
  for (const double left : {50, 400}) {
    BusyProcess process;
    process.run(1000, 1000, 1500);
    process.run(8, 1000, left);
    EXPECT_LT(process.run(1000, 1000, left), 0.02);
  }
}

TEST(YieldTrials, ResumesWhenThatThreadHasGone) {
  BusyProcess process;
  process.run(1000, 1000, 100);
  process.run(800, 1000, 1500);
  EXPECT_GT(process.run(1000, 1000, 1500), 0.97);
}

}  // namespace
}  // namespace ibwsd
