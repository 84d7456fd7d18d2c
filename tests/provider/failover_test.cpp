// Which path is tried, and when.
#include <gtest/gtest.h>

#include <future>
#include <set>

#include "provider/transport/rdma/path/hold_down.hpp"
#include "provider/transport/rdma/path/rail_table.hpp"
#include "tests/provider/running_loop.hpp"

namespace ibwsd {
namespace {

using namespace std::chrono_literals;

Gid ipv4(uint8_t network, uint8_t host) {
  return {.guid = {0, 0, 0xff, 0xff, 10, 0, network, host}};
}

// The peer lists its rails in another order than this end.
class Rails : public testing::Test {
 protected:
  Rails() {
    rails_.set_own({ipv4(1, 1), ipv4(2, 1), ipv4(3, 1)}, {.infiniband = false});
    rails_.learn({2, true, ipv4(2, 2)});
    rails_.learn({1, true, ipv4(3, 2)});
    EXPECT_FALSE(rails_.known());
    rails_.learn({0, true, ipv4(1, 2)});
  }
  static RailPair on(uint8_t own, uint8_t peer) { return {ipv4(own, 1), ipv4(peer, 2)}; }

  std::set<Gid> down_;
  RailTable rails_{[this](const Gid& rail) { return !down_.contains(rail); }};
};

TEST_F(Rails, HomeComesFirstUnlessItHasFailed) {
  EXPECT_EQ(rails_.ranked({}, true).front(), on(1, 1));
  const std::vector<RailPair> pairs = rails_.ranked(on(1, 1), true);
  ASSERT_EQ(pairs.size(), 9);
  EXPECT_EQ(pairs[0], on(2, 2));
  EXPECT_EQ(pairs[1], on(3, 3));
  EXPECT_EQ(pairs.back(), on(1, 1));
}

TEST_F(Rails, ThePeersWordMayBeDoubtedButNotOurOwn) {
  down_ = {ipv4(1, 1), ipv4(2, 1)};
  rails_.learn({1, false, ipv4(3, 2)});
  EXPECT_EQ(rails_.ranked({}, true).size(), 2);
  EXPECT_EQ(rails_.ranked({}, false).size(), 3);
}

TEST_F(Rails, AStandbySharesNoPort) {
  EXPECT_EQ(rails_.standby_for(on(1, 1)), on(2, 2));
  down_ = {ipv4(2, 1), ipv4(3, 1)};
  EXPECT_EQ(rails_.standby_for(on(1, 1)), std::nullopt);
}

TEST_F(Rails, OnlyChangesAreNews) {
  EXPECT_EQ(rails_.news({}, true).size(), 3);
  EXPECT_TRUE(rails_.news({}, false).empty());
  down_ = {ipv4(2, 1)};
  const std::vector<RailMessage> news = rails_.news({}, false);
  ASSERT_EQ(news.size(), 1);
  EXPECT_EQ(std::pair(news[0].index, news[0].up), std::pair(uint8_t{1}, false));
}

TEST_F(Rails, AnotherJoinTokenIsAnotherProcess) {
  rails_.learn({.index = 1, .address = ipv4(3, 2), .join_token = {std::byte{1}}});
  EXPECT_FALSE(rails_.known());
}

// A timer may be late but never early, so only lower bounds are checked.
class HoldDownTest : public testing::Test {
 protected:
  static constexpr Duration kHoldDown = 10ms;

  void SetUp() override { hold_down_.emplace(loop(), kHoldDown); }
  void TearDown() override {
    loop().call([&] { hold_down_.reset(); });
  }

  // The time from `fault` to the trial, which ends as `verdict` says.
  Duration wait_after(const EventLoop::Task& fault, void (HoldDown::*verdict)(const RailPair&)) {
    std::promise<Deadline> tried;
    HoldDown::Ticket ticket;
    const Deadline start = Clock::now();
    loop().call([&] {
      fault();
      ticket = hold_down_->when_clear(path_, [&] {
        (*hold_down_.*verdict)(path_);
        tried.set_value(Clock::now());
      });
    });
    const Duration waited = tried.get_future().get() - start;
    loop().call([] {});
    return waited;
  }

  std::optional<HoldDown> hold_down_;
  const RailPair path_{ipv4(1, 1), ipv4(1, 2)};
};

TEST_F(HoldDownTest, DoublesWithEachFlap) {
  for (const int times : {1, 2, 4}) {
    const auto fault = [&] { hold_down_->on_broken(path_, Clock::now()); };
    EXPECT_GE(wait_after(fault, &HoldDown::on_worked), times * kHoldDown);
  }
}

TEST_F(HoldDownTest, DoublesWithEachFailedTrial) {
  const Deadline start = Clock::now();
  wait_after([&] { hold_down_->on_missed(path_); }, &HoldDown::on_missed);
  wait_after([] {}, &HoldDown::on_missed);
  wait_after([] {}, &HoldDown::on_worked);
  EXPECT_GE(Clock::now() - start, (1 + 2 + 4) * kHoldDown);
}

TEST_F(HoldDownTest, OneTriesForAllOfTenThousand) {
  constexpr int kWaiters = 10'000;
  int calls = 0;
  int calls_before_success = 0;
  std::promise<void> all;
  std::vector<HoldDown::Ticket> tickets;
  const auto try_path = [&] {
    if (++calls < 3) {
      hold_down_->on_missed(path_);
    } else if (calls == 3) {
      loop().post([&] {
        calls_before_success = calls;
        hold_down_->on_worked(path_);
      });
    } else if (calls == kWaiters) {
      all.set_value();
    }
  };
  const Deadline start = Clock::now();
  loop().call([&] {
    hold_down_->on_missed(path_);
    std::generate_n(std::back_inserter(tickets), kWaiters,
                    [&] { return hold_down_->when_clear(path_, try_path); });
  });
  all.get_future().wait();
  loop().call([] {});
  EXPECT_EQ(calls_before_success, 3);
  EXPECT_GE(Clock::now() - start, kWaiters / 8 * 1ms);
}

}  // namespace
}  // namespace ibwsd
