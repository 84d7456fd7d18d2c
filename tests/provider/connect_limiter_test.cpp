#include "provider/transport/rdma/cm/connect_limiter.hpp"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "tests/provider/running_loop.hpp"

namespace ibwsd {
namespace {

class SetUps : public testing::Test {
 protected:
  static constexpr size_t kCount = 300;

  // Queues kCount for one peer, and returns when `started` has run for each.
  void run(const std::function<void(size_t)>& started) {
    std::promise<void> all;
    loop().call([&] {
      for (size_t i = 0; i < kCount; ++i) {
        turns.push_back(limiter->queue({.port = 1}, [&, i] {
          order.push_back(i);
          started(i);
          if (i + 1 == kCount) {
            all.set_value();
          }
        }));
      }
    });
    all.get_future().wait();
    loop().call([&] {
      turns.clear();
      limiter.reset();
    });
    EXPECT_TRUE(std::ranges::is_sorted(order));
  }

  std::optional<ConnectLimiter> limiter{loop()};
  std::vector<std::shared_ptr<ConnectLimiter::Turn>> turns;
  std::vector<size_t> order;
};

TEST_F(SetUps, GoAFewAtATime) {
  size_t finished = 0;
  run([&](size_t i) {
    EXPECT_LT(i - finished, kCount / 2);
    loop().post([&, i] {
      ++finished;
      turns[i]->note_redirect();
      turns[i].reset();
    });
  });
  EXPECT_EQ(order.size(), kCount);
}

TEST_F(SetUps, ThatHangDoNotKeepTheOthersBackForGood) {
  run([](size_t /*i*/) {});
  EXPECT_EQ(order.size(), kCount);
}

TEST_F(SetUps, ThatHangAreBoundedInNumber) {
  constexpr size_t kMost = ConnectLimiter::kMostUnderWay;
  std::promise<size_t> started;
  loop().call([&] {
    for (size_t i = 0; i < 2 * kMost; ++i) {
      turns.push_back(limiter->queue({.port = 1}, [&, i] {
        order.push_back(i);
        if (order.size() == kMost) {
          // The loop runs its timers in order, so the limiter's next doubling would come first.
          loop().post_after(std::chrono::milliseconds(300),
                            [&] { started.set_value(order.size()); });
        }
      }));
    }
  });
  EXPECT_EQ(started.get_future().get(), kMost);
  loop().call([&] {
    turns.clear();
    limiter.reset();
  });
}

TEST_F(SetUps, ThatAreOnlySlowLetNoMoreIn) {
  int steps_left = 3;
  size_t at_first = 0;
  EventLoop::Task slow_step = [&] {
    at_first = at_first == 0 ? order.size() : at_first;
    EXPECT_EQ(order.size(), at_first);
    // Longer than the limiter waits for set-ups that hang.
    std::this_thread::sleep_for(std::chrono::milliseconds(150));
    turns.front()->note_progress();
    if (--steps_left > 0) {
      loop().post(slow_step);
    }
  };
  run([&](size_t i) {
    if (i == 0) {
      loop().post(slow_step);
    }
  });
  EXPECT_EQ(steps_left, 0);
}

TEST_F(SetUps, ThatAreGivenUpNeverStart) {
  run([&](size_t /*i*/) { turns[kCount - 2].reset(); });
  EXPECT_EQ(order.size(), kCount - 1);
}

}  // namespace
}  // namespace ibwsd
