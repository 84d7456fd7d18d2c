// The record by which the holders of a socket pass it between them.
#include "provider/socket/owner_record.hpp"

#include <gtest/gtest.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

namespace ibwsd {
namespace {

class Holders : public testing::Test {
 protected:
  // The child's exit status is what `action` gives.
  template <typename Action>
  pid_t in_child(Action action) {
    const pid_t child = fork();
    if (child == 0) {
      OwnerRecord::after_fork_in_child();
      _exit(static_cast<int>(action()));
    }
    return child;
  }
  pid_t take_over_in_child() {
    return in_child([&] { return share.take_over(-1); });
  }
  static OwnerRecord::Found found_by(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_TRUE(WIFEXITED(status));
    return static_cast<OwnerRecord::Found>(WEXITSTATUS(status));
  }

  OwnerRecord share = OwnerRecord::create(1, 1).at(0);
};

TEST_F(Holders, ACallKeepsThePlainSocketUntilItEnds) {
  OwnerRecord::Call call = share.begin_call();
  ASSERT_TRUE(call);
  const pid_t child = take_over_in_child();
  while (share.mine() && !share.wanted()) {
    std::this_thread::yield();
  }
  EXPECT_TRUE(share.mine() || share.bar() == IBWSD_REASON_SHARED);
  call.reset();
  EXPECT_EQ(found_by(child), OwnerRecord::Found::kOnKernel);
  EXPECT_FALSE(share.begin_call());
}

TEST_F(Holders, ABriefWaitCountsForAWhileAndALastingOneForEver) {
  using Wait = OwnerRecord::Wait;
  const auto leave_wait_behind = [&](Wait wait) {
    found_by(in_child(
        [&] { return share.forget_wait(), share.take_over(-1), share.set_wait(wait), 0; }));
    share.take_over(-1);
  };
  for (const Wait own : {Wait::kLasting, Wait::kBrief, Wait::kNone}) {
    share.set_wait(own);
    EXPECT_EQ(share.others_wait_until(), Deadline());
  }
  const Deadline before = Clock::now();
  leave_wait_behind(Wait::kBrief);
  EXPECT_GT(share.others_wait_until(), before + BriefWaits::kRenewalPeriod);
  EXPECT_LT(share.others_wait_until(), Clock::now() + 3 * BriefWaits::kRenewalPeriod);
  leave_wait_behind(Wait::kLasting);
  EXPECT_EQ(share.others_wait_until(), kNever);
}

TEST_F(Holders, AFencedCallThatStallsHasNoEffectOnceAnotherHolderHasGoneOn) {
  const OwnerRecord::Call call = share.begin_call(OwnerRecord::CallKind::kFenced);
  EXPECT_EQ(found_by(take_over_in_child()), OwnerRecord::Found::kOnKernel);
  EXPECT_EQ(share.bar(), IBWSD_REASON_NONE);
  EXPECT_EQ(share.lease().system_call(SYS_getpid, {}), -EAGAIN);
}

TEST_F(Holders, ACallThatNeverEndsLeavesTheSocketToTheKernel) {
  OwnerRecord::Call call = share.begin_call();
  EXPECT_EQ(found_by(take_over_in_child()), OwnerRecord::Found::kOnKernel);
  EXPECT_EQ(share.bar(), IBWSD_REASON_SHARED);
  call.reset();
  EXPECT_FALSE(share.mine());
}

TEST_F(Holders, AnOwnerThatDiesInACallLosesNothing) {
  found_by(in_child([&] {
    share.take_over(-1);
    return share.begin_call().release() != nullptr;
  }));
  EXPECT_EQ(share.take_over(-1), OwnerRecord::Found::kOnKernel);
  EXPECT_TRUE(share.begin_call());
}

TEST_F(Holders, ThoseThatKeepAlternatingStayOnTheKernel) {
  for (int returns = 0; returns <= 28; ++returns) {
    EXPECT_EQ(share.bar(), IBWSD_REASON_NONE) << returns;
    found_by(take_over_in_child());
    share.take_over(-1);
  }
  EXPECT_EQ(share.bar(), IBWSD_REASON_SHARED);
}

}  // namespace
}  // namespace ibwsd
