// A thread that waits for a link while another takes the events, and so has no descriptor to watch.
#include "provider/runtime/waiter.hpp"

#include <gtest/gtest.h>

#include <csignal>
#include <thread>

#include "provider/support/event_fd.hpp"

namespace ibwsd {
namespace {

using Outcome = Waiter::Outcome;

// Repeats `action` until the wait is over, since it may come before the thread sleeps.
Outcome outcome_of_wait(const std::function<void(Waiter&, pthread_t)>& action) {
  Waiter waiter;
  std::atomic<bool> is_over = false;
  std::jthread other([&, sleeper = pthread_self()] {
    while (!is_over) {
      action(waiter, sleeper);
      std::this_thread::yield();
    }
  });
  const Outcome outcome = waiter.wait({}, {.on_links = true, .queues = 0});
  is_over = true;
  other.join();
  EXPECT_EQ(woken_followers, 0);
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

// A completion queue that never has an event.
class SilentQueue final : public EventSource {
 public:
  using EventSource::EventSource;
  void take_batch() override {}
  void arm_and_drain() override { armed = std::max(armed, wanted()); }
  void on_event() override {}
  int event_fd() const override { return fd_.get(); }
  uint64_t events_taken() const override { return 0; }
  Status open(EventLoop& loop) { return start_events(loop); }

  Armed armed = Armed::kNo;

 private:
  PrivateFd fd_ = make_event_fd();
};

TEST(Follower, TheLastThatIsWokenArmsTheQueues) {
  EventLoop unstarted;
  ASSERT_TRUE(unstarted.open());
  const auto queue = std::move(
      *Progress::add<SilentQueue>([&](SilentQueue& made) { return made.open(unstarted); }));
  woken_followers = 2;
  {
    const Progress::Sleeper sleeper(kWakeService, queue->bit());
    EXPECT_EQ(queue->armed, Armed::kForUrgent);
    Progress::on_follower_running();
    EXPECT_EQ(queue->armed, Armed::kForUrgent);
    Progress::on_follower_running();
    EXPECT_EQ(queue->armed, Armed::kForAll);
  }
  Progress::remove(*queue);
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
