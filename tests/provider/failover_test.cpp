// Which path is tried, and when.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <set>

#include "provider/support/placement.hpp"
#include "provider/transport/rdma/path/failback_policy.hpp"
#include "provider/transport/rdma/path/failover_search.hpp"
#include "provider/transport/rdma/path/hold_down.hpp"
#include "provider/transport/rdma/path/rail_choice.hpp"
#include "provider/transport/rdma/path/rail_table.hpp"
#include "provider/transport/rdma/path/refusal_streak.hpp"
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

TEST(RailChoice, ANearDeviceComesBeforeTheFirstRailsCardUnlessItIsDown) {
  std::map<Gid, HostRail> rails{{ipv4(1, 1), {"first", 1, false, true, 7, false}},
                                {ipv4(2, 1), {"same card", 1, false, true, 7, false}},
                                {ipv4(3, 1), {"near", 1, false, true, 8, true}}};
  EXPECT_EQ(choose_rails(rails, ipv4(1, 1), 4), (std::vector{ipv4(1, 1), ipv4(3, 1), ipv4(2, 1)}));
  rails[ipv4(3, 1)].up = false;
  EXPECT_EQ(choose_rails(rails, ipv4(1, 1), 2), (std::vector{ipv4(1, 1), ipv4(2, 1)}));
}

TEST(RailChoice, APortIsNamedOnceByTheAddressMostLikeTheFirst) {
  const std::map<Gid, HostRail> rails{{ipv4(200, 1), {"first", 1}},
                                      {ipv4(202, 1), {"first", 1}},
                                      {ipv4(3, 1), {"second", 1}},
                                      {ipv4(201, 1), {"second", 1}}};
  EXPECT_EQ(choose_rails(rails, ipv4(200, 1), 4), (std::vector{ipv4(200, 1), ipv4(201, 1)}));
}

TEST(RailChoice, CpuMasksAreComparedFromTheirEnds) {
  EXPECT_TRUE(share_a_cpu("00ff,00000000", "0010,00000000"));
  EXPECT_FALSE(share_a_cpu("00ff,00000000", "ff00,ffffffff"));
  EXPECT_FALSE(share_a_cpu("00000001,00000000", "1"));
  EXPECT_TRUE(share_a_cpu("", "1"));
}

TEST(RailChoice, ADeviceIsNearIfThisProcessMayUseOneOfItsCpus) {
  const std::filesystem::path directory = testing::TempDir() + "device-" + std::to_string(getpid());
  EXPECT_TRUE(runs_near(directory.native()));
  std::filesystem::create_directories(directory / "device");
  for (const char digit : {'0', 'f'}) {
    std::ofstream(directory / "device/local_cpus") << std::string(CPU_SETSIZE, digit) << '\n';
    EXPECT_EQ(runs_near(directory.native()), digit == 'f');
  }
  std::filesystem::remove_all(directory);
}

class Search : public Rails {
 protected:
  static constexpr Deadline kStart{1h};
  std::vector<RailPair> round() {
    search_.start_round(rails_);
    std::vector<RailPair> tried;
    while (const auto pair = search_.next_pair(rails_)) {
      tried.push_back(*pair);
    }
    return tried;
  }

  FailoverSearch search_;
};

// Each of the six ports is up or down, as far as this end has heard.
TEST_F(Search, TriesEveryPairThatCouldWorkOnceWhicheverPortsAreDown) {
  for (unsigned down = 0; down < 64; ++down) {
    down_.clear();
    for (uint8_t rail = 1; rail <= 3; ++rail) {
      if ((down >> (rail - 1) & 1) != 0) {
        down_.insert(ipv4(rail, 1));
      }
      rails_.learn({uint8_t((4 - rail) % 3), (down >> (rail + 2) & 1) == 0, ipv4(rail, 2)});
    }
    search_.finish();
    search_.on_link_lost(kStart, on(1, 1), false, "");
    const size_t own = 3 - std::popcount(down & 7);
    // Only the first round believes what the peer said before the link broke.
    for (const size_t peers : {size_t(3 - std::popcount(down >> 3)), size_t{3}}) {
      const std::vector<RailPair> tried = round();
      EXPECT_EQ(std::set(tried.begin(), tried.end()).size(), own * peers) << down;
      EXPECT_EQ(tried.size(), own * peers) << down;
      search_.end_round(0);
    }
  }
}

TEST_F(Search, SkipsAPortThatWentDownDuringTheRound) {
  search_.on_link_lost(kStart, on(1, 1), false, "");
  search_.start_round(rails_);
  down_ = {ipv4(2, 1)};
  EXPECT_EQ(search_.next_pair(rails_), on(3, 3));
}

TEST_F(Search, PausesEverLonger) {
  search_.on_link_lost(kStart, on(1, 1), false, "");
  for (const auto pause : {10ms, 20ms, 40ms, 80ms, 160ms, 320ms, 640ms, 1280ms, 1280ms}) {
    EXPECT_EQ(search_.end_round(0), pause);
  }
  EXPECT_EQ(search_.end_round(128), 1920ms);
  EXPECT_EQ(search_.length(kStart + 5s), 5s);
}

TEST_F(Search, ASecondLossBelongsToTheSameSearch) {
  EXPECT_EQ(search_.on_link_lost(kStart, on(1, 1), false, "first"), 250ms);
  EXPECT_EQ(search_.on_link_lost(kStart + 4s, on(2, 2), false, "second"), std::nullopt);
  EXPECT_EQ(search_.detail(), "second");
  EXPECT_EQ(round().back(), on(2, 2));
  EXPECT_EQ(search_.length(kStart + 5s), 5s);
}

TEST_F(Search, RailsThatKeepLosingDataGetNoHeadStart) {
  Deadline now = kStart;
  for (const auto& [gap, intact, head_start] : {std::tuple{0ms, true, 250ms},
                                                {900ms, true, 250ms},
                                                {900ms, true, 250ms},
                                                {900ms, true, 0ms},
                                                {900ms, false, 250ms},
                                                {900ms, true, 250ms},
                                                {900ms, true, 250ms},
                                                {1000ms, true, 250ms}}) {
    EXPECT_EQ(search_.on_link_lost(now += gap, on(1, 1), intact, ""), head_start);
    EXPECT_TRUE(search_.finish());
  }
}

TEST_F(Search, ProbesTheAnchorUnlessOtherStreamsAreStillArriving) {
  search_.on_link_lost(kStart, on(1, 1), false, "");
  EXPECT_TRUE(search_.probes_anchor(kStart + 250ms, kStart - 1ms));
  EXPECT_FALSE(search_.probes_anchor(kStart + 250ms, kStart + 100ms));
  EXPECT_TRUE(search_.probes_anchor(kStart + 350ms, kStart + 100ms));
  EXPECT_TRUE(search_.probes_anchor(kStart + 5s, kStart + 4999ms));
}

TEST_F(Rails, FailbackWantsHomeOnceItIsUpAndOtherwiseAStandby) {
  FailbackPolicy policy;
  EXPECT_EQ(policy.plan(rails_, on(1, 1), false).wanted, std::nullopt);
  EXPECT_EQ(policy.plan(rails_, on(1, 1), true).wanted, on(2, 2));
  EXPECT_FALSE(policy.moves_to(rails_, on(1, 1)));

  down_ = {ipv4(1, 1)};
  auto plan = policy.plan(rails_, on(2, 2), true);
  EXPECT_TRUE(plan.left_home && plan.home_port_changed && !policy.home_up());
  EXPECT_EQ(plan.wanted, on(3, 3));
  plan = policy.plan(rails_, on(3, 3), false);
  EXPECT_FALSE(plan.left_home || plan.home_port_changed || plan.wanted);

  down_.clear();
  plan = policy.plan(rails_, on(3, 3), true);
  EXPECT_TRUE(plan.home_port_changed && policy.home_up());
  EXPECT_EQ(plan.wanted, on(1, 1));
  EXPECT_TRUE(policy.moves_to(rails_, on(1, 1)));
  EXPECT_FALSE(policy.moves_to(rails_, on(2, 2)));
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

TEST(RefusalStreak, OnlyAnUnbrokenOneShowsThatThePeerIsGone) {
  RefusalStreak streak;
  Deadline now = Clock::now();
  const auto refused_round = [&] {
    streak.start_round();
    return streak.on_refused(now += RefusalStreak::kLongest / 2);
  };
  EXPECT_FALSE(refused_round());
  EXPECT_FALSE(refused_round());
  streak.start_round();
  EXPECT_FALSE(refused_round());
  EXPECT_FALSE(refused_round());
  streak.on_connected();
  EXPECT_FALSE(refused_round());
  EXPECT_FALSE(refused_round());
  EXPECT_TRUE(refused_round());
}

}  // namespace
}  // namespace ibwsd
