// A thread that waits for a link while another takes the events, and so has no descriptor to watch.
#include "provider/runtime/waiter.hpp"

#include <gtest/gtest.h>

#include <csignal>
#include <thread>

namespace ibwsd {
namespace {

using Outcome = Waiter::Outcome;

// Repeats `action` until the wait is over, since it may come before the thread sleeps.
Outcome outcome_of_wait(const std::function<void(Waiter&, pthread_t)>& action) {
  Waiter waiter;
  std::atomic<bool> is_over = false;
  const std::jthread other([&, sleeper = pthread_self()] {
    while (!is_over) {
      action(waiter, sleeper);
      std::this_thread::yield();
    }
  });
  const Outcome outcome = waiter.wait({}, {.on_links = true, .queues = 0});
  is_over = true;
  return outcome;
}

TEST(Follower, TimesOut) {
  Waiter waiter;
  const Deadline deadline = Clock::now() + std::chrono::milliseconds(2);
  EXPECT_EQ(waiter.wait({}, {.deadline = deadline, .on_links = true, .queues = 0}),
            Outcome::kTimedOut);
  EXPECT_GE(Clock::now(), deadline);
}

TEST(Follower, MissesNoWakeUp) {
  for (int round = 0; round < 1000; ++round) {
    ASSERT_EQ(outcome_of_wait([](Waiter& waiter, pthread_t /*sleeper*/) { waiter.wake(); }),
              Outcome::kWoken);
  }
}

TEST(Follower, IsInterruptedEvenByAHandlerThatRestartsCalls) {
  struct sigaction action {};
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  ASSERT_EQ(sigaction(SIGUSR1, &action, nullptr), 0);
  EXPECT_EQ(outcome_of_wait(
                [](Waiter& /*waiter*/, pthread_t sleeper) { pthread_kill(sleeper, SIGUSR1); }),
            Outcome::kInterrupted);
}

}  // namespace
}  // namespace ibwsd
