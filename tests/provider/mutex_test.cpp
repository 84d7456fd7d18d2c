#include "provider/support/mutex.hpp"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace ibwsd {
namespace {

TEST(Mutex, AdmitsOneAtATimeAndEverySleeperInTheEnd) {
  constexpr int kThreads = 16;
  constexpr int kTurns = 500;
  Mutex mutex(LockRank::kUnranked);
  int count = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int turn = 0; turn < kTurns; ++turn) {
        const Guard guard(mutex);
        const int before = count;
        // The others run meanwhile, and fall asleep on the lock.
        std::this_thread::yield();
        count = before + 1;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(count, kThreads * kTurns);
}

}  // namespace
}  // namespace ibwsd
