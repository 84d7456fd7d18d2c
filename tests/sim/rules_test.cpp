// What an adapter refuses, and how it says so.

#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/sim/harness.hpp"

namespace ibwsd::sim {
namespace {

using Rules = TwoHosts;

constexpr int kInitMask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

TEST_F(Rules, TransitionsNeedExactlyTheirAttributes) {
  const End end(a_);
  const ibv_qp_attr init{.qp_state = IBV_QPS_INIT, .port_num = 1};
  EXPECT_EQ(end.move_to(IBV_QPS_RTS), EINVAL);
  EXPECT_EQ(end.modify(init, kInitMask & ~IBV_QP_PORT), EINVAL);
  EXPECT_EQ(end.modify(init, kInitMask | IBV_QP_TIMEOUT), EINVAL);
  EXPECT_EQ(end.modify({.qp_state = IBV_QPS_INIT, .port_num = 3}, kInitMask), EINVAL);
  EXPECT_EQ(end.query().qp_state, IBV_QPS_RESET);

  end.connect(b_, 1);
  EXPECT_EQ(end.modify({.timeout = 14}, IBV_QP_TIMEOUT), EINVAL);
  EXPECT_EQ(end.modify({.min_rnr_timer = 32}, IBV_QP_MIN_RNR_TIMER), EINVAL);
  EXPECT_EQ(end.modify({.min_rnr_timer = 1}, IBV_QP_MIN_RNR_TIMER), 0);
  EXPECT_EQ(end.query().min_rnr_timer, 1);
}

TEST_F(Rules, PostingNeedsTheRightState) {
  const End end(a_);
  EXPECT_EQ(end.post_receive(), EINVAL);
  end.connect(b_, 1, IBV_QPS_RTR);
  EXPECT_EQ(end.post_receive(), 0);
  EXPECT_EQ(end.ping(), EINVAL);
}

TEST_F(Rules, RequestsKeepToTheQpsLimits) {
  const Link link(a_, b_, {.receives = 1});
  const End& end = link.near;
  const ibv_sge byte = end.range(0, 1);
  const ibv_sge target = link.far.range(0, 0);
  EXPECT_EQ(end.post(IBV_WR_RDMA_WRITE, {end.range(0, kInlineLimit)}, target, IBV_SEND_INLINE), 0);
  EXPECT_EQ(
      end.post(IBV_WR_RDMA_WRITE, {end.range(0, kInlineLimit), byte}, target, IBV_SEND_INLINE),
      EINVAL);
  EXPECT_EQ(end.post(IBV_WR_RDMA_WRITE, {byte, byte, byte}, target), EINVAL);
  EXPECT_EQ(end.post(IBV_WR_ATOMIC_FETCH_AND_ADD, {byte}, target), EINVAL);
  EXPECT_EQ(end.post_receive({byte, byte, byte}), EINVAL);
  EXPECT_EQ(end.post_receive(), 0);
  EXPECT_EQ(end.post_receive(), ENOMEM);
}

TEST_F(Rules, UnsignalledSendsHoldSlotsUntilALaterCompletionIsPolled) {
  const Link link(a_, b_, {.sends = 4});
  const auto write = [&](unsigned flags) {
    return link.near.post(IBV_WR_RDMA_WRITE, {}, {}, flags);
  };
  for (const unsigned flags : {0, 0, int{IBV_SEND_SIGNALED}, 0}) ASSERT_EQ(write(flags), 0);
  EXPECT_EQ(write(0), ENOMEM);
  EXPECT_EQ(link.near.next_completion().status, IBV_WC_SUCCESS);
  for (int freed = 0; freed < 3; ++freed) EXPECT_EQ(write(0), 0);
  EXPECT_TRUE(link.near.has_no_completion());
  EXPECT_EQ(write(0), ENOMEM);
}

TEST_F(Rules, AnOverrunCqIsBroken) {
  const Link link(a_, b_, {.completions = 2});
  for (int i = 0; i < 3; ++i) ASSERT_EQ(link.near.post(IBV_WR_RDMA_WRITE, {}), 0);
  ibv_wc completion{};
  EXPECT_LT(ibv_poll_cq(link.near.cq.get(), 1, &completion), 0);
  const ibv_async_event event = a_.next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_CQ_ERR);
  EXPECT_EQ(event.element.cq, link.near.cq.get());
}

// Each makes a range that a QP of `end` may not write to.
using BadRange = ibv_sge (*)(End& end, Owned<ibv_mr, ibv_dereg_mr>& keep, ibv_pd* other_pd);

ibv_sge register_again(End& end, Owned<ibv_mr, ibv_dereg_mr>& keep, ibv_pd* pd, int access) {
  keep.reset((ibv_reg_mr)(pd, end.buffer.data(), end.buffer.size(), access));
  return {end.range(0, 0).addr, 8, keep->lkey};
}

constexpr std::array<BadRange, 5> kBadRanges{
    [](End& end, auto&, ibv_pd*) { return end.range(end.buffer.size() - 7, 8); },
    [](End& end, auto&, ibv_pd*) { return end.range(-1, 8); },
    [](End& end, auto& keep, ibv_pd* other) {
      return register_again(end, keep, other, kAllAccess);
    },
    [](End& end, auto& keep, ibv_pd*) { return register_again(end, keep, end.mr->pd, 0); },
    [](End& end, auto& keep, ibv_pd*) {
      const ibv_sge stale = register_again(end, keep, end.mr->pd, kAllAccess);
      keep.reset();
      return stale;
    }};

TEST_F(Rules, ABadRemoteKeyBreaksBothEnds) {
  const Owned<ibv_pd, ibv_dealloc_pd> other_pd(ibv_alloc_pd(b_.context.get()));
  for (const BadRange bad_range : kBadRanges) {
    Link link(a_, b_);
    Owned<ibv_mr, ibv_dereg_mr> region;
    std::fill(link.near.buffer.begin(), link.near.buffer.end(), 1);
    const ibv_sge target = bad_range(link.far, region, other_pd.get());
    ASSERT_EQ(link.near.post(IBV_WR_RDMA_WRITE, {link.near.range(0, 8)}, target, 0), 0);
    EXPECT_EQ(link.near.next_completion().status, IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(b_.next_event().event_type, IBV_EVENT_QP_ACCESS_ERR);
    EXPECT_EQ(link.near.query().qp_state, IBV_QPS_ERR);
    EXPECT_EQ(link.far.query().qp_state, IBV_QPS_ERR);
    EXPECT_EQ(link.far.buffer, std::vector<uint8_t>(link.far.buffer.size()));
  }
}

TEST_F(Rules, ABadLocalKeyIsAProtectionError) {
  const Owned<ibv_pd, ibv_dealloc_pd> other_pd(ibv_alloc_pd(a_.context.get()));
  for (const BadRange bad_range : kBadRanges) {
    Link link(a_, b_);
    Owned<ibv_mr, ibv_dereg_mr> region;
    const ibv_sge local = bad_range(link.near, region, other_pd.get());
    ASSERT_EQ(link.near.post(IBV_WR_RDMA_READ, {local}, link.far.range(0, 8)), 0);
    EXPECT_EQ(link.near.next_completion().status, IBV_WC_LOC_PROT_ERR);
    EXPECT_EQ(link.far.query().qp_state, IBV_QPS_RTS);
  }
}

TEST_F(Rules, TheQpItselfMustAllowRemoteWrites) {
  const Link link(a_, b_);
  ASSERT_EQ(link.far.modify({.qp_access_flags = 0}, IBV_QP_ACCESS_FLAGS), 0);
  ASSERT_EQ(link.near.post(IBV_WR_RDMA_WRITE, {link.near.range(0, 8)}, link.far.range(0, 8)), 0);
  EXPECT_EQ(link.near.next_completion().status, IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(b_.next_event().event_type, IBV_EVENT_QP_REQ_ERR);
}

TEST_F(Rules, ASendMustFitItsReceive) {
  const Link link(a_, b_);
  ASSERT_EQ(link.far.post_receive({link.far.range(0, 8)}), 0);
  ASSERT_EQ(link.near.post(IBV_WR_SEND, {link.near.range(0, 9)}), 0);
  EXPECT_EQ(link.near.next_completion().status, IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(link.far.next_completion().status, IBV_WC_LOC_LEN_ERR);
}

TEST_F(Rules, ASendWaitsForAReceive) {
  Link link(a_, b_);
  const uint64_t waits = status_number("rnr_waits");
  link.near.buffer[0] = 42;
  ASSERT_EQ(
      link.near.post(IBV_WR_SEND, {link.near.range(0, 1)}, {}, IBV_SEND_SIGNALED | IBV_SEND_INLINE),
      0);
  link.near.buffer[0] = 0;
  EXPECT_GT(status_number("rnr_waits"), waits);
  EXPECT_TRUE(link.near.has_no_completion());
  ASSERT_EQ(link.far.post_receive({link.far.range(0, 1)}), 0);
  EXPECT_EQ(link.near.next_completion().status, IBV_WC_SUCCESS);
  EXPECT_EQ(link.far.next_completion().byte_len, 1);
  EXPECT_EQ(link.far.buffer[0], 42);
}

TEST_F(Rules, RnrRetriesRunOut) {
  const Link link(a_, b_, {.rnr_retry = 2});
  const uint64_t waits = status_number("rnr_waits");
  ASSERT_EQ(link.near.ping(), 0);
  EXPECT_EQ(link.near.next_completion().status, IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_EQ(status_number("rnr_waits"), waits + 2);
}

TEST_F(Rules, TheErrorStateFlushesEverythingInOrder) {
  const Link link(a_, b_);
  const End& end = link.near;
  ASSERT_EQ(end.ping(0, 1), 0);
  ASSERT_EQ(end.ping(0, 2), 0);
  ASSERT_EQ(end.post_receive({}, 3), 0);
  ASSERT_EQ(end.move_to(IBV_QPS_ERR), 0);
  ASSERT_EQ(end.ping(0, 4), 0);
  ASSERT_EQ(end.post_receive({}, 5), 0);
  for (uint64_t id = 1; id <= 5; ++id) {
    const ibv_wc completion = end.next_completion();
    EXPECT_EQ(completion.wr_id, id);
    EXPECT_EQ(completion.status, IBV_WC_WR_FLUSH_ERR);
  }
}

TEST_F(Rules, ObjectsInUseCannotBeDestroyed) {
  const End end(a_);
  EXPECT_EQ(ibv_destroy_cq(end.cq.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_comp_channel(end.channel.get()), EBUSY);
  EXPECT_EQ(ibv_dealloc_pd(a_.pd.get()), EBUSY);
}

TEST_F(Rules, RegistrationChecksAccessAndPages) {
  const auto page = static_cast<size_t>(getpagesize());
  void* memory = mmap(nullptr, page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_EQ(ibv_reg_mr(a_.pd.get(), memory, page, int{IBV_ACCESS_REMOTE_WRITE}), nullptr);
  EXPECT_EQ(errno, EINVAL);
  munmap(memory, page);
  EXPECT_EQ(ibv_reg_mr(a_.pd.get(), memory, page, 0), nullptr);
  EXPECT_EQ(errno, EFAULT);
}

TEST_F(Rules, AUserCanPinOnlyUpToTheLimit) {
  Child user([](Child&) {
    const Adapter adapter("a");
    constexpr uid_t kNobody = 65534;
    if (geteuid() == 0 && setuid(kNobody) != 0) GTEST_SKIP() << "no other user in this namespace";
    const auto page = static_cast<size_t>(getpagesize());
    const rlimit limit{4 * page, 4 * page};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    void* memory = mmap(nullptr, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const auto pin = [&] {
      return Owned<ibv_mr, ibv_dereg_mr>(ibv_reg_mr(adapter.pd.get(), memory, 3 * page, 0));
    };
    auto first = pin();
    EXPECT_NE(first, nullptr);
    EXPECT_EQ(pin(), nullptr);
    EXPECT_EQ(errno, ENOMEM);
    first.reset();
    EXPECT_NE(pin(), nullptr);
  });
  EXPECT_EQ(user.wait(), 0);
}

}  // namespace
}  // namespace ibwsd::sim
