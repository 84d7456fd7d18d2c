// Guarded copies, the reading of seccomp filters, and the time-outs of a silent peer.
#include <gtest/gtest.h>
#include <linux/seccomp.h>

#include <numeric>

#include "preload/seccomp_filter.hpp"
#include "provider/socket/liveness.hpp"
#include "provider/support/guarded_copy.hpp"

namespace ibwsd {
namespace {

TEST(GuardedCopy, CopiesExactlyItsBytes) {
  std::array<uint8_t, 320> from{};
  std::iota(from.begin(), from.end(), uint8_t{1});
  for (size_t size = 0; size <= 300; ++size) {
    std::array<uint8_t, 320> to{};
    std::array<uint8_t, 320> wanted{};
    std::copy_n(&from[5], size, &wanted[3]);
    ASSERT_TRUE(guarded_copy(&to[3], &from[5], size));
    ASSERT_EQ(to, wanted) << size;
  }
}

constexpr sock_filter kLoadNumber = BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0);
constexpr sock_filter kLoadSecondArgument = BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 24);
constexpr sock_filter kAllow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
constexpr sock_filter kKill = BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS);

bool allows(std::initializer_list<sock_filter> steps, const SystemCall& call) {
  return filter_allows(steps, call);
}

TEST(SeccompFilter, FollowsTheCallsNumber) {
  const std::initializer_list<sock_filter> steps{kLoadNumber, BPF_JUMP(BPF_JMP | BPF_JGE, 10, 0, 1),
                                                 kKill, kAllow};
  EXPECT_TRUE(allows(steps, {9}));
  EXPECT_FALSE(allows(steps, {10}));
}

TEST(SeccompFilter, UnknownArgumentMayHaveAnyValue) {
  const std::initializer_list<sock_filter> steps{
      kLoadSecondArgument, BPF_STMT(BPF_ALU | BPF_AND, 0xff), BPF_JUMP(BPF_JMP | BPF_JEQ, 7, 0, 1),
      kKill, kAllow};
  EXPECT_FALSE(allows(steps, {1}));
  EXPECT_FALSE(allows(steps, {1, {{0, 8}}}));
  EXPECT_FALSE(allows(steps, {1, {{1, 0x107}}}));
  EXPECT_TRUE(allows(steps, {1, {{1, 8}}}));
}

TEST(SeccompFilter, ValueThatDiffersBetweenPathsIsUnknown) {
  const auto verdict_is = [](uint32_t other) {
    return allows({kLoadSecondArgument, BPF_JUMP(BPF_JMP | BPF_JEQ, 0, 0, 2),
                   BPF_STMT(BPF_LD | BPF_IMM, SECCOMP_RET_ALLOW), BPF_STMT(BPF_JMP | BPF_JA, 1),
                   BPF_STMT(BPF_LD | BPF_IMM, other), BPF_STMT(BPF_RET | BPF_A, 0)},
                  {1});
  };
  EXPECT_TRUE(verdict_is(SECCOMP_RET_ALLOW));
  EXPECT_FALSE(verdict_is(SECCOMP_RET_TRAP));
}

TEST(SeccompFilter, OnlyARealErrorWillDoForACallThatMayFail) {
  const SystemCall optional{1, {}, SystemCall::Need::kMayFail};
  EXPECT_TRUE(allows({BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS)}, optional));
  EXPECT_FALSE(allows({BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS)}, {1}));
  EXPECT_FALSE(allows({BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO)}, optional));
}

TEST(SeccompFilter, FilterThatRunsOffItsEndAllowsNothing) {
  EXPECT_FALSE(allows({kLoadNumber}, {1}));
  EXPECT_FALSE(allows({BPF_STMT(BPF_JMP | BPF_JA, UINT32_MAX), kAllow}, {1}));
}

TEST(Liveness, KeepaliveEndsALostLinkAfterItsProbes) {
  using std::chrono::seconds;
  const Liveness::Options options{true, seconds(10), seconds(2), 3};
  const Deadline lost{seconds(100)};
  Liveness liveness;
  liveness.on_link_lost(lost);
  EXPECT_FALSE(
      liveness.look(lost + seconds(5), options, {.anchor_silence = seconds(60)}).timed_out);
  EXPECT_TRUE(liveness.look(lost + seconds(6), options, {.anchor_silence = seconds(60)}).timed_out);
  EXPECT_FALSE(liveness.look(lost + seconds(6), options, {.anchor_silence = seconds(1)}).timed_out);
}

TEST(Liveness, SlowReaderIsNoStuckReader) {
  using std::chrono::seconds;
  const Liveness::Options options{.user_timeout = seconds(2)};
  Liveness liveness;
  for (uint64_t second = 0; second < 10; ++second) {
    EXPECT_FALSE(liveness.look(Deadline(seconds(second)), options, {true, true, second}).timed_out);
  }
  EXPECT_TRUE(liveness.look(Deadline(seconds(12)), options, {true, true, 9}).timed_out);
}

}  // namespace
}  // namespace ibwsd
