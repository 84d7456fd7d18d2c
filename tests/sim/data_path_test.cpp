// What arrives, and when, whatever the receiving program is doing.

#include <algorithm>
#include <filesystem>
#include <thread>

#include "tests/sim/harness.hpp"

namespace ibwsd::sim {
namespace {

using DataPath = TwoHosts;

std::vector<uint8_t> pattern(size_t size) {
  std::vector<uint8_t> bytes(size);
  for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<uint8_t>(i % 251 + 1);
  return bytes;
}

void fill(End& end) {
  std::ranges::copy(pattern(end.buffer.size()), end.buffer.begin());
}

// Connects an end to one in another process, and fills its receive queue.
// Gives the start of the other's buffer.
ibv_sge meet(const Child& line, const End& own, const Adapter& remote) {
  line.tell(own.qp->qp_num);
  own.connect(remote, static_cast<uint32_t>(line.hear()));
  while (own.post_receive({own.range(0, own.buffer.size())}) == 0) continue;
  line.tell(own.range(0, 0).addr);
  line.tell(own.mr->rkey);
  return {line.hear(), 0, static_cast<uint32_t>(line.hear())};
}

Owned<ibv_srq, ibv_destroy_srq> create_srq(const Adapter& adapter, uint32_t size) {
  ibv_srq_init_attr wanted{.attr = {.max_wr = size}};
  return Owned<ibv_srq, ibv_destroy_srq>(ibv_create_srq(adapter.pd.get(), &wanted));
}

TEST_F(DataPath, EveryOperationCarriesEverySize) {
  for (const size_t size : {2, 64, 16352, 16353, 100'000}) {
    for (const auto opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
      SCOPED_TRACE(testing::Message() << "size " << size << ", opcode " << opcode);
      Link link(a_, b_, {.buffer_bytes = size});
      const auto halves = [&](const End& end, size_t first) {
        return std::vector{end.range(0, first), end.range(first, size - first)};
      };
      fill(opcode == IBV_WR_RDMA_READ ? link.far : link.near);
      ASSERT_EQ(link.far.post_receive(halves(link.far, 1), 5), 0);
      ASSERT_EQ(link.near.post(opcode, halves(link.near, size / 2), link.far.range(0, size),
                               IBV_SEND_SIGNALED, 9),
                0);
      EXPECT_EQ(link.near.next_completion().status, IBV_WC_SUCCESS);
      if (opcode != IBV_WR_RDMA_READ) {
        const ibv_wc arrival = link.far.next_completion();
        EXPECT_EQ(arrival.wr_id, 5);
        EXPECT_EQ(arrival.byte_len, size);
        EXPECT_EQ(arrival.opcode, opcode == IBV_WR_SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        EXPECT_EQ(arrival.imm_data, opcode == IBV_WR_SEND ? 0 : 9);
      }
      EXPECT_TRUE(link.far.buffer == pattern(size) && link.near.buffer == pattern(size));
    }
  }
}

TEST_F(DataPath, APlainWriteLandsWithoutAnyPoll) {
  Link link(a_, b_);
  const volatile uint8_t& target = link.far.buffer[0];
  for (uint8_t value = 1; value < 20; ++value) {
    link.near.buffer[0] = value;
    ASSERT_EQ(link.near.post(IBV_WR_RDMA_WRITE, {link.near.range(0, 1)}, link.far.range(0, 1)), 0);
    while (target != value) std::this_thread::yield();
    EXPECT_EQ(link.near.next_completion().status, IBV_WC_SUCCESS);
  }
}

TEST_F(DataPath, AnArmedCqRaisesOneEvent) {
  const Link link(a_, b_);
  for (int i = 0; i < 5; ++i) ASSERT_EQ(link.far.post_receive(), 0);
  ASSERT_EQ(link.near.ping(0), 0);
  ibv_req_notify_cq(link.far.cq.get(), 1);
  ASSERT_EQ(link.near.ping(0), 0);
  EXPECT_FALSE(link.far.take_event());
  ASSERT_EQ(link.near.ping(IBV_SEND_SOLICITED), 0);
  EXPECT_TRUE(link.far.take_event());

  ibv_req_notify_cq(link.far.cq.get(), 0);
  ASSERT_EQ(link.near.ping(0), 0);
  ASSERT_EQ(link.near.ping(0), 0);
  EXPECT_TRUE(link.far.take_event());
  EXPECT_FALSE(link.far.take_event());
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(DataPath, DestroyingACqWithdrawsItsEvent) {
  Link link(a_, b_);
  ibv_req_notify_cq(link.near.cq.get(), 0);
  ASSERT_EQ(link.near.post(IBV_WR_RDMA_WRITE, {}), 0);
  EXPECT_TRUE(is_readable(link.near.channel->fd));
  link.near.qp.reset();
  link.near.cq.reset();
  EXPECT_FALSE(is_readable(link.near.channel->fd));
}

TEST_F(DataPath, AStoppedReceiverHoldsUpNoSenderAndLosesNothing) {
  constexpr size_t kMessage = 64 << 10;
  constexpr uint32_t kMessages = 64;
  const Shape shape{.receives = kMessages, .buffer_bytes = kMessage * kMessages};
  Child receiver([&](Child& parent) {
    const Adapter adapter("b");
    const End end(adapter, shape);
    meet(parent, end, a_);
    parent.hear();
    for (uint32_t i = 0; i < kMessages; ++i) EXPECT_EQ(end.next_completion().imm_data, i);
    EXPECT_TRUE(end.buffer == pattern(shape.buffer_bytes));
  });
  {
    End end(a_, shape);
    fill(end);
    ibv_sge target = meet(receiver, end, b_);
    receiver.stop();
    for (uint32_t i = 0; i < kMessages; ++i, target.addr += kMessage) {
      ASSERT_EQ(end.post(IBV_WR_RDMA_WRITE_WITH_IMM, {end.range(i * kMessage, kMessage)}, target,
                         IBV_SEND_SIGNALED, i),
                0);
      ASSERT_EQ(end.next_completion().status, IBV_WC_SUCCESS);
    }
  }
  receiver.resume();
  receiver.tell(0);
  EXPECT_EQ(receiver.wait(), 0);
}

TEST_F(DataPath, AReceiverThatNeverPollsTakesMoreThanTheWireHolds) {
  constexpr size_t kMessage = 1 << 20;
  constexpr uint32_t kMessages = 40;
  Link link(a_, b_, {.sends = kMessages, .receives = kMessages, .buffer_bytes = kMessage});
  fill(link.near);
  for (uint32_t i = 0; i < kMessages; ++i) ASSERT_EQ(link.far.post_receive(), 0);
  for (uint32_t i = 0; i < kMessages; ++i) {
    ASSERT_EQ(link.near.post(IBV_WR_RDMA_WRITE_WITH_IMM, {link.near.range(0, kMessage)},
                             link.far.range(0, kMessage), IBV_SEND_SIGNALED, i),
              0);
  }
  for (uint32_t i = 0; i < kMessages; ++i) EXPECT_EQ(link.near.next_completion().wr_id, i);
  for (uint32_t i = 0; i < kMessages; ++i) EXPECT_EQ(link.far.next_completion().imm_data, i);
  EXPECT_TRUE(link.far.buffer == link.near.buffer);
}

TEST_F(DataPath, AKilledPeerLeavesItsDataAndThenSilence) {
  Child sender([&](Child& parent) {
    const Adapter adapter("b");
    End end(adapter);
    fill(end);
    meet(parent, end, a_);
    ASSERT_EQ(end.post(IBV_WR_SEND, {end.range(0, end.buffer.size())}), 0);
    parent.tell(end.next_completion().status);
    parent.hear();
  });
  const End end(a_);
  meet(sender, end, b_);
  ASSERT_EQ(sender.hear(), IBV_WC_SUCCESS);
  sender.kill();
  EXPECT_EQ(control("status").find(R"({"host": "b", "pid")"), std::string::npos);
  EXPECT_EQ(end.next_completion().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(end.buffer == pattern(end.buffer.size()));
  ASSERT_EQ(end.post(IBV_WR_RDMA_WRITE, {}), 0);
  EXPECT_EQ(end.next_completion().status, IBV_WC_RETRY_EXC_ERR);
}

TEST_F(DataPath, AChildCannotHarmItsParentsObjects) {
  const Link link(a_, b_);
  ASSERT_EQ(link.far.post_receive(), 0);
  Child child([&](Child&) {
    EXPECT_EQ(link.near.ping(), EACCES);
    EXPECT_EQ(ibv_destroy_qp(link.far.qp.get()), EACCES);
    close(link.far.channel->fd);
    ibv_close_device(b_.context.get());
  });
  ASSERT_EQ(child.wait(), 0);
  ibv_req_notify_cq(link.far.cq.get(), 0);
  ASSERT_EQ(link.near.ping(0, 7), 0);
  EXPECT_TRUE(link.far.take_event());
  EXPECT_EQ(link.far.next_completion().imm_data, 7);
}

TEST_F(DataPath, ThousandsOfQpsShareOneCqAndNoDescriptors) {
  // More than a CQ has bells.
  constexpr uint32_t kPairs = 4200;
  const auto open_descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto srq = create_srq(b_, kPairs);
  const End near(a_);
  const End far(b_, {.completions = kPairs, .srq = srq.get()});
  const auto descriptors = open_descriptors();
  std::vector<Owned<ibv_qp, ibv_destroy_qp>> senders;
  std::vector<Owned<ibv_qp, ibv_destroy_qp>> receivers;
  for (uint32_t i = 0; i < kPairs; ++i) {
    ibv_qp* sender = senders.emplace_back(create_qp(a_.pd.get(), near.cq.get(), {})).get();
    ibv_qp* receiver =
        receivers.emplace_back(create_qp(b_.pd.get(), far.cq.get(), far.shape)).get();
    connect_qp(sender, address_of(b_, 1), receiver->qp_num, {});
    connect_qp(receiver, address_of(a_, 1), sender->qp_num, {});
    ASSERT_EQ(far.post_receive(), 0);
    ibv_send_wr ping{.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = i};
    ibv_send_wr* refused = nullptr;
    ASSERT_EQ(ibv_post_send(sender, &ping, &refused), 0);
  }
  EXPECT_EQ(open_descriptors(), descriptors);
  for (uint32_t i = 0; i < kPairs; ++i) {
    const ibv_wc arrival = far.next_completion();
    ASSERT_EQ(arrival.qp_num, receivers.at(arrival.imm_data)->qp_num);
  }
  EXPECT_TRUE(far.has_no_completion());
}

TEST_F(DataPath, ManySendersKeepTheirOrderAndLoseNoWakeUp) {
  // More than a CQ watches directly.
  constexpr uint32_t kSenders = 6;
  constexpr uint32_t kMessages = 5000;
  constexpr uint32_t kReceives = 1024;
  const auto srq = create_srq(b_, kReceives);
  const End far(b_, {.completions = kReceives, .srq = srq.get()});
  for (uint32_t i = 0; i < kReceives; ++i) ASSERT_EQ(far.post_receive(), 0);
  std::vector<Owned<ibv_qp, ibv_destroy_qp>> receivers;
  std::vector<std::jthread> threads;
  for (uint32_t sender = 0; sender < kSenders; ++sender) {
    auto end = std::make_unique<End>(a_);
    ibv_qp* receiver =
        receivers.emplace_back(create_qp(b_.pd.get(), far.cq.get(), far.shape)).get();
    end->connect(b_, receiver->qp_num);
    connect_qp(receiver, address_of(a_, 1), end->qp->qp_num, {});
    threads.emplace_back([sender, end = std::move(end)] {
      for (uint32_t i = 0; i < kMessages; ++i) {
        ASSERT_EQ(end->ping(IBV_SEND_SIGNALED, i * kSenders + sender), 0);
        ASSERT_EQ(end->next_completion().status, IBV_WC_SUCCESS);
      }
    });
  }
  std::vector<uint32_t> received(kSenders);
  for (uint32_t i = 0; i < kSenders * kMessages; ++i) {
    const uint32_t tag = far.next_completion().imm_data;
    EXPECT_EQ(tag / kSenders, received[tag % kSenders]++);
    EXPECT_EQ(far.post_receive(), 0);
  }
}

TEST_F(DataPath, WhatWasAcknowledgedIsDeliveredBeforeTheLastWqeEvent) {
  const auto srq = create_srq(b_, 2);
  const End near(a_);
  const End far(b_, {.srq = srq.get()});
  near.connect(b_, far.qp->qp_num);
  far.connect(a_, near.qp->qp_num);
  for (int i = 0; i < 2; ++i) ASSERT_EQ(far.post_receive(), 0);
  ASSERT_EQ(near.ping(0), 0);
  ASSERT_EQ(far.move_to(IBV_QPS_ERR), 0);
  EXPECT_EQ(b_.next_event().event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_EQ(far.next_completion().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(far.has_no_completion());
}

TEST_F(DataPath, TotalsOutliveTheQp) {
  const auto totals = [] {
    return std::vector{status_number("qps_created"),       status_number("sends"),
                       status_number("inline_sends"),      status_number("signalled_sends"),
                       status_number("zero_length_sends"), status_number("bytes_sent")};
  };
  std::vector<uint64_t> expected = totals();
  {
    const Link link(a_, b_);
    const End& end = link.near;
    for (const unsigned flags : {int{IBV_SEND_INLINE}, int{IBV_SEND_INLINE}, 0}) {
      ASSERT_EQ(end.post(IBV_WR_RDMA_WRITE, {end.range(0, 10)}, link.far.range(0, 10), flags), 0);
    }
    ASSERT_EQ(end.post(IBV_WR_RDMA_WRITE, {}), 0);
    EXPECT_NE(control("status").find(R"("state": "RTS", "port": 1, "alt_port": 0, )"
                                     R"("migration_state": "MIGRATED", "ack_timeout": 8, )"
                                     R"("retry_count": 2, "mtu": 1024})"),
              std::string::npos);
  }
  const std::vector<uint64_t> added{2, 4, 2, 1, 1, 30};
  std::ranges::transform(expected, added, expected.begin(), std::plus());
  EXPECT_EQ(totals(), expected);
}

}  // namespace
}  // namespace ibwsd::sim
