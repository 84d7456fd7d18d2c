// The provider's small parts that need no device.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include "provider/runtime/waiter.hpp"
#include "provider/socket/autocork.hpp"
#include "provider/socket/discovery_backoff.hpp"
#include "provider/socket/shrink_throttle.hpp"
#include "provider/stream/io_cursor.hpp"
#include "provider/support/endpoint.hpp"
#include "provider/support/settings.hpp"
#include "provider/support/socket_owner.hpp"
#include "provider/transport/rdma/path/path.hpp"
#include "provider/transport/shm/ring_filler.hpp"

namespace ibwsd {
namespace {

using namespace std::chrono_literals;

class Setting : public testing::Test {
 protected:
  // Reads an environment that has this one variable.
  Settings given(const char* name, const std::string& value) {
    for (const SettingRow& row : setting_rows()) {
      unsetenv(row.name);
    }
    setenv(name, value.c_str(), 1);
    bad_.clear();
    const Settings result = read_settings(bad_);
    unsetenv(name);
    return result;
  }
  bool is_legal(const char* name, const std::string& value) {
    given(name, value);
    return bad_.empty();
  }

  std::vector<BadSetting> bad_;
};

TEST_F(Setting, EveryDefaultParses) {
  ASSERT_FALSE(setting_rows().empty());
  for (const SettingRow& row : setting_rows()) {
    Settings parsed{};
    EXPECT_TRUE(row.parse(row.default_value, parsed)) << row.name;
  }
}

TEST_F(Setting, EmptyCountsAsUnset) {
  const Settings defaults = given("IBWSD_QP_RETRY", " ");
  EXPECT_TRUE(bad_.empty());
  EXPECT_EQ(defaults.qp_retry, 6);
  EXPECT_EQ(defaults.cm_retry, 4);
  EXPECT_EQ(defaults.sa_timeout, 500ms);
  EXPECT_FALSE(defaults.use_apm || defaults.strict);
}

TEST_F(Setting, RangesIncludeBothEndsAndNoMore) {
  for (const auto& [name, least, most] : {std::tuple{"IBWSD_CM_RETRY", 4, 15},
                                          {"IBWSD_QP_RETRY", 0, 7},
                                          {"IBWSD_PKT_LIFE", -31, 31},
                                          {"IBWSD_SA_TIMEOUT", 1, 60'000},
                                          {"IBWSD_USE_APM", 0, 1}}) {
    for (const int value : {least - 1, least, most, most + 1}) {
      EXPECT_EQ(is_legal(name, std::to_string(value)), value >= least && value <= most)
          << name << "=" << value;
    }
  }
}

TEST_F(Setting, PacketLifeIsSigned) {
  EXPECT_EQ(given("IBWSD_PKT_LIFE", "-3").pkt_life, -3);
  EXPECT_EQ(given("IBWSD_PKT_LIFE", "+3").pkt_life, 3);
}

TEST_F(Setting, MalformedNumbersAreRefused) {
  for (const char* text : {"x", "1x", "1.5", "+", "+-1", "0x", "1 1", "99999999999999999999"}) {
    EXPECT_FALSE(is_legal("IBWSD_PKT_LIFE", text)) << text;
  }
}

TEST_F(Setting, WarningHasNameValueAndRangeAndTheDefaultIsUsed) {
  EXPECT_EQ(given("IBWSD_CM_RETRY", "99").cm_retry, 4);
  ASSERT_EQ(bad_.size(), 1);
  EXPECT_EQ(bad_[0].message,
            "IBWSD_CM_RETRY=99 is not legal: expected 4 to 15; using the default, 4");
}

TEST_F(Setting, SwitchesTakeWords) {
  EXPECT_TRUE(given("IBWSD_USE_APM", "Yes").use_apm);
  EXPECT_TRUE(is_legal("IBWSD_USE_APM", "off"));
  EXPECT_FALSE(is_legal("IBWSD_USE_APM", "o"));
}

TEST_F(Setting, TimesTakeUnits) {
  EXPECT_EQ(given("IBWSD_OFFLOAD_AFTER", "250us").offload_after, 250us);
  EXPECT_EQ(given("IBWSD_OFFLOAD_AFTER", "7").offload_after, 7ms);
  EXPECT_EQ(given("IBWSD_OFFLOAD_AFTER", "3 s").offload_after, 3s);
  EXPECT_FALSE(is_legal("IBWSD_OFFLOAD_AFTER", "3h"));
  EXPECT_FALSE(is_legal("IBWSD_OFFLOAD_AFTER", "9223372036854775807s"));
  EXPECT_FALSE(is_legal("IBWSD_SA_TIMEOUT", "999us"));
}

TEST_F(Setting, CpuMaskSpansWords) {
  constexpr const char* kName = "IBWSD_POLL_THREAD_AFFINITY_MASK";
  const auto mask = given(kName, "0x2000000000000000a").service_cpus;
  EXPECT_EQ(mask[0], 10);
  EXPECT_EQ(mask[1], 2);
  EXPECT_FALSE(is_legal(kName, "0xg"));
  EXPECT_FALSE(is_legal(kName, std::string(257, 'f')));
}

TEST_F(Setting, LogPathMustFit) {
  EXPECT_STREQ(given("IBWSD_LOG_FILE", "a.log").log_file.data(), "a.log");
  EXPECT_FALSE(is_legal("IBWSD_LOG_FILE", std::string(4096, 'a')));
}

TEST(AckTimeout, IsCappedBeforeTheChangeIsAdded) {
  EXPECT_EQ(ack_timeout(19, 0), 14);
  EXPECT_EQ(ack_timeout(19, 2), 16);
  EXPECT_EQ(ack_timeout(19, -2), 12);
  EXPECT_EQ(ack_timeout(9, 0), 9);
}

TEST(AckTimeout, FitsItsFieldAndNeverMeansForEver) {
  EXPECT_EQ(ack_timeout(0, 0), 14);
  EXPECT_EQ(ack_timeout(14, -31), 1);
  EXPECT_EQ(ack_timeout(14, 31), 31);
}

TEST(Sibling, GuessSwapsTheTwoPorts) {
  const Guid first{0, 2, 0xc9, 3, 0, 0, 0, 0x11};
  const Guid second{0, 2, 0xc9, 3, 0, 0, 0, 0x12};
  EXPECT_EQ(guess_sibling(first), second);
  EXPECT_EQ(guess_sibling(second), first);
}

Endpoint from_v6(const char* text, uint32_t scope = 0) {
  sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_port = htons(80), .sin6_scope_id = scope};
  inet_pton(AF_INET6, text, &address.sin6_addr);
  sockaddr_storage storage{};
  std::memcpy(&storage, &address, sizeof address);
  return Endpoint::from(storage).value_or(Endpoint{});
}

TEST(Endpoints, MappedAddressesAreIpv4) {
  EXPECT_EQ(from_v6("::ffff:192.0.2.1"), (Endpoint{AF_INET, 80, {192, 0, 2, 1}}));
  EXPECT_EQ(from_v6("::ffff:192.0.2.1").text(), "192.0.2.1:80");
  EXPECT_EQ(from_v6("2001:db8::1").with_port(7).text(), "[2001:db8::1]:7");
}

TEST(Endpoints, OnlyLinkLocalAddressesKeepTheirScope) {
  EXPECT_EQ(from_v6("fe80::1", 3).scope, 3);
  EXPECT_EQ(from_v6("2001:db8::1", 3).scope, 0);
}

TEST(Endpoints, SurviveTheRoundTripThroughASockaddr) {
  for (const Endpoint& endpoint : {from_v6("::ffff:192.0.2.1"), from_v6("fe80::1", 3)}) {
    EXPECT_EQ(Endpoint::from(endpoint.to_sockaddr()), endpoint);
  }
}

TEST(Endpoints, OtherFamiliesAndBadDescriptorsHaveNone) {
  EXPECT_FALSE(Endpoint::from({.ss_family = AF_UNIX}));
  EXPECT_FALSE(Endpoint::local_of(-1));
}

class Cursor : public testing::Test {
 protected:
  std::string first_ = "abc";
  std::string second_ = "de";
  const std::array<iovec, 4> parts_{
      {{nullptr, 0}, {first_.data(), 3}, {nullptr, 0}, {second_.data(), 2}}};
  IoCursor cursor_{parts_, 5};
};

TEST_F(Cursor, CopiesAcrossPartsAndEmptyOnes) {
  std::string out(3, ' ');
  cursor_.skip(1);
  cursor_.copy_to(std::as_writable_bytes(std::span(out)));
  EXPECT_EQ(out, "bcd");
  EXPECT_EQ(cursor_.remaining(), 1);
}

TEST_F(Cursor, FillsAcrossParts) {
  cursor_.fill_from(std::as_bytes(std::span("1234", 4)));
  EXPECT_EQ(first_ + second_, "1234e");
}

TEST_F(Cursor, DescribesUpToTheLimitWithoutMoving) {
  std::array<iovec, 4> storage{};
  cursor_.skip(1);
  EXPECT_EQ(cursor_.describe(std::span(storage).first(1), 100).size(), 1);
  ASSERT_EQ(cursor_.describe(storage, 3).size(), 2);
  EXPECT_EQ(storage[0].iov_base, &first_[1]);
  EXPECT_EQ(storage[0].iov_len, 2);
  EXPECT_EQ(storage[1].iov_len, 1);
  EXPECT_EQ(cursor_.remaining(), 4);
}

TEST_F(Cursor, DiscardingOneOnlyCounts) {
  IoCursor nowhere = IoCursor::discarding(4);
  nowhere.fill_from(std::as_bytes(std::span(first_)));
  EXPECT_EQ(nowhere.remaining(), 1);
  EXPECT_TRUE(nowhere.discards());
  EXPECT_FALSE(cursor_.discards());
}

TEST(Autocorks, SendsThatAnswerReadsGoAtOnce) {
  Autocork autocork;
  for (uint32_t turn = 1; turn < 1000; ++turn) {
    ASSERT_EQ(autocork.on_send(64, 0, turn), Autocork::Verdict::kSend);
  }
}

TEST(Autocorks, LargeSendsGoAtOnce) {
  Autocork autocork;
  for (int i = 0; i < 1000; ++i) {
    ASSERT_EQ(autocork.on_send(4096, 0, 0), Autocork::Verdict::kSend);
  }
}

TEST(Autocorks, ShortRunsGoAtOnce) {
  Autocork autocork;
  for (int i = 0; i < 1000; ++i) {
    ASSERT_EQ(autocork.on_send(64, 0, 0), Autocork::Verdict::kSend);
    if (i % 16 == 0) {
      autocork.end();
    }
  }
}

// This holds however fast the loop runs.
TEST(Autocorks, NothingIsGatheredBeforeATimerIsSet) {
  Autocork autocork;
  bool timer_set = false;
  for (int i = 1; i < 10'000; ++i) {
    const Autocork::Verdict verdict = autocork.on_send(64, 0, 0);
    timer_set = timer_set || verdict == Autocork::Verdict::kGatherAndSetTimer;
    ASSERT_TRUE(timer_set || verdict == Autocork::Verdict::kSend);
    if (i % 100 == 0) {
      autocork.end();
      timer_set = false;
    }
  }
}

int waits_until_next_spin(SpinPolicy& policy) {
  int waits = 1;
  while (!policy.should_spin()) {
    ++waits;
  }
  return waits;
}

// Threads that wait in turns of `turn` reports each, the first of them `lead` times as often.
bool first_thread_has_small_share(int threads, int cpus, int turn = 1, int lead = 1) {
  std::vector<WaitShare> shares(threads);
  uint32_t total = UINT32_MAX - 1000;
  int small = 0;
  int verdicts = 0;
  for (int round = 0; round < 200; ++round) {
    for (int thread = 0; thread < threads; ++thread) {
      for (int report = 0; report < turn * (thread == 0 ? lead : 1); ++report) {
        shares[thread].on_report(total += WaitShare::kWaitsPerReport, cpus);
        small += thread == 0 && shares[0].is_small() ? 1 : 0;
        verdicts += thread == 0 ? 1 : 0;
      }
    }
  }
  return 2 * small > verdicts;
}

TEST(Spinning, IsForAsManyBusyThreadsAsThereAreCpus) {
  for (const int cpus : {1, 2, 8, 64}) {
    for (const int turn : {1, 8}) {
      EXPECT_FALSE(first_thread_has_small_share(cpus, cpus, turn)) << cpus << " " << turn;
      EXPECT_TRUE(first_thread_has_small_share(2 * cpus, cpus, turn)) << cpus << " " << turn;
    }
    EXPECT_TRUE(first_thread_has_small_share(cpus + 1, cpus)) << cpus;
  }
}

TEST(Spinning, GoesOnBesideManyThreadsThatWaitRarely) {
  EXPECT_FALSE(first_thread_has_small_share(50, 2, 1, 100));
}

TEST(Spinning, ResumesOnceTheOtherThreadsAreIdle) {
  WaitShare share;
  uint32_t total = 0;
  share.on_report(total += WaitShare::kWaitsPerReport, 2);
  share.on_report(total += 1'000'000'000, 2);
  EXPECT_TRUE(share.is_small());
  for (int report = 0; report < 32; ++report) {
    share.on_report(total += WaitShare::kWaitsPerReport, 2);
  }
  EXPECT_FALSE(share.is_small());
}

TEST(Spinning, BacksOffToABoundWhileItIsWasted) {
  SpinPolicy policy;
  int last = waits_until_next_spin(policy);
  EXPECT_EQ(last, 1);
  for (int i = 0; i < 40; ++i) {
    policy.wasted();
    const int gap = waits_until_next_spin(policy);
    EXPECT_GE(gap, last);
    last = gap;
  }
  EXPECT_EQ(last, 256);
}

TEST(Spinning, OneSuccessForgivesAll) {
  SpinPolicy policy;
  for (int i = 0; i < 40; ++i) {
    policy.wasted();
  }
  waits_until_next_spin(policy);
  policy.ended_after(2);
  policy.wasted();
  EXPECT_TRUE(policy.should_spin());
}

TEST(Spinning, AnAnswerThatWasAlreadyThereForgivesNothing) {
  SpinPolicy policy;
  for (int i = 0; i < 40; ++i) {
    policy.wasted();
  }
  waits_until_next_spin(policy);
  policy.ended_after(1);
  policy.wasted();
  EXPECT_EQ(waits_until_next_spin(policy), 256);
  policy.ended_after(2);
  policy.wasted();
  EXPECT_TRUE(policy.should_spin());
}

TEST(Spinning, ACrowdedCpuIsForgivenOnlyByManySuccesses) {
  SpinPolicy policy;
  for (int i = 0; i < 40; ++i) {
    policy.crowded();
  }
  EXPECT_EQ(waits_until_next_spin(policy), 1024);
  policy.ended_after(2);
  policy.crowded();
  EXPECT_GT(waits_until_next_spin(policy), 900);
  for (int i = 0; i < 200; ++i) {
    policy.ended_after(2);
  }
  policy.crowded();
  EXPECT_TRUE(policy.should_spin());
}

TEST(DiscoveryBackoff, LooksAgainWhenAQuietConnectionTurnsBusy) {
  DiscoveryBackoff backoff;
  backoff.open({});
  EXPECT_FALSE(backoff.has_outgrown(100)) << "the first looks are frequent anyway";
  for (int look = 0; look < 40; ++look) {
    backoff.count_look({});
    backoff.see_worth(look);
  }
  EXPECT_LT(backoff.due(), Deadline() + std::chrono::seconds(5));
  EXPECT_FALSE(backoff.has_outgrown(70));
  EXPECT_TRUE(backoff.has_outgrown(100));
}

// Gives how many of `turns` went the other way, which takes `cost` against the usual way's 100.
int hold(AdaptiveChoice& contest, int turns, int cost) {
  int others = 0;
  for (; turns > 0; --turns) {
    const bool other = contest.try_other();
    contest.note(other, 1, Duration(other ? cost : 100));
    others += other ? 1 : 0;
  }
  return others;
}

TEST(AdaptiveChoice, FollowsTheFasterWayAsThatChanges) {
  AdaptiveChoice contest(1);
  EXPECT_LT(hold(contest, 10'000, 200), 30);
  hold(contest, 5'000, 50);
  EXPECT_GT(hold(contest, 10'000, 50), 9'970);
  EXPECT_LT(hold(contest, 10'000, 200), 40);
}

TEST(SocketOwner, AnotherUserNeedsTheVerySocketsOwnershipFd) {
  const PrivateFd listener(socket(AF_INET, SOCK_STREAM, 0));
  const PrivateFd client(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_storage address = Endpoint{.family = AF_INET, .address = {127, 0, 0, 1}}.to_sockaddr();
  ASSERT_EQ(bind(listener.get(), as_sockaddr(address), sizeof address), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  address = Endpoint::local_of(listener.get())->to_sockaddr();
  ASSERT_EQ(connect(client.get(), as_sockaddr(address), sizeof address), 0);
  const PrivateFd server(accept(listener.get(), nullptr, nullptr));
  const Ends ends{*Endpoint::local_of(server.get()), *Endpoint::peer_of(server.get())};
  const uid_t stranger = geteuid() + 1;
  EXPECT_TRUE(holds_socket(geteuid(), {}, ends));
  EXPECT_FALSE(holds_socket(stranger, {}, ends));
  EXPECT_FALSE(holds_socket(stranger, client, ends));
  EXPECT_TRUE(holds_socket(stranger, server, ends));
}

TEST(ShrinkThrottle, LastsOnlyWhileConnectionsClimbSteeply) {
  constexpr size_t kGain = ShrinkThrottle::kLeastGain;
  ShrinkThrottle throttle;
  EXPECT_TRUE(throttle.goes_on(kGain));
  EXPECT_TRUE(throttle.goes_on(5 * kGain));
  EXPECT_FALSE(throttle.goes_on(6 * kGain - 1));
  EXPECT_FALSE(throttle.goes_on(6 * kGain - 1));
  EXPECT_FALSE(throttle.goes_on(kGain));
  EXPECT_TRUE(throttle.goes_on(2 * kGain));
}

TEST(RingFiller, CopiesAnySizeToAnyPlace) {
  std::vector<std::byte> from(70'000);
  std::generate(from.begin(), from.end(), [at = 0]() mutable { return std::byte(++at % 251); });
  for (size_t offset = 0; offset < 130; ++offset) {
    const auto part = std::span(from).subspan(offset / 2, 20'000 + 331 * offset);
    std::vector<std::byte> to(from.size());
    // A new one takes the way past the caches first.
    RingFiller().copy(part, &to[offset]);
    ASSERT_TRUE(std::ranges::equal(std::span(to).subspan(offset, part.size()), part));
    ASSERT_EQ(to[offset + part.size()], std::byte{});
  }
}

}  // namespace
}  // namespace ibwsd
