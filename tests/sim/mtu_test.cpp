// For a fabric with --mtu-a 4096 --mtu-b 1024,2048.

#include "tests/sim/cm_harness.hpp"

namespace ibwsd::sim {
namespace {

using Mtus = TwoHosts;

ibv_wc_status transfer(const End& from, const End& to, ibv_wr_opcode opcode, size_t length) {
  require(from.post(opcode, {from.range(0, length)}, to.range(0, length)) == 0, "post");
  return from.next_completion().status;
}

ibv_mtu active_mtu(const Adapter& adapter) {
  ibv_port_attr attributes{};
  require(ibv_query_port(adapter.context.get(), adapter.port, &attributes) == 0, "query");
  return attributes.active_mtu;
}

TEST_F(Mtus, EachPortReportsItsOwn) {
  EXPECT_EQ(active_mtu(a_), IBV_MTU_4096);
  EXPECT_EQ(active_mtu(Adapter("a", 2)), IBV_MTU_4096);
  EXPECT_EQ(active_mtu(b_), IBV_MTU_1024);
  EXPECT_EQ(active_mtu(Adapter("b", 2)), IBV_MTU_2048);
}

TEST_F(Mtus, OnlyPacketsAboveEitherPortsAreLost) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    for (const auto& [from, to] : {std::pair(&a_, &b_), std::pair(&b_, &a_)}) {
      const Link fitting(*from, *to, {.mtu = IBV_MTU_1024});
      EXPECT_EQ(transfer(fitting.near, fitting.far, opcode, 4096), IBV_WC_SUCCESS);
      const Link oversized(*from, *to, {.mtu = IBV_MTU_4096});
      EXPECT_EQ(transfer(oversized.near, oversized.far, opcode, 1024), IBV_WC_SUCCESS);
      EXPECT_EQ(transfer(oversized.near, oversized.far, opcode, 1025), IBV_WC_RETRY_EXC_ERR);
    }
  }
}

TEST_F(Mtus, NothingOvertakesALostPacket) {
  const Link link(a_, b_, {.mtu = IBV_MTU_4096});
  ASSERT_EQ(link.far.post_receive({link.far.range(0, 4096)}), 0);
  ASSERT_EQ(link.near.post(IBV_WR_SEND, {link.near.range(0, 4096)}), 0);
  ASSERT_EQ(link.near.ping(), 0);
  EXPECT_EQ(link.near.next_completion().status, IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(link.far.has_no_completion());
}

TEST_F(Mtus, BothEndsMustAgree) {
  const End near(a_, {.mtu = IBV_MTU_1024});
  const End far(b_, {.mtu = IBV_MTU_512});
  near.connect(b_, far.qp->qp_num);
  far.connect(a_, near.qp->qp_num);
  EXPECT_EQ(transfer(near, far, IBV_WR_RDMA_WRITE, 512), IBV_WC_SUCCESS);
  EXPECT_EQ(transfer(near, far, IBV_WR_RDMA_WRITE, 513), IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(Mtus, OnlyTheSaKnowsTheOtherPorts) {
  const Channel channel;
  EXPECT_EQ(channel.resolve("127.0.0.2")->route.path_rec->mtu,
            has_profile("roce") ? IBV_MTU_4096 : IBV_MTU_1024);
}

}  // namespace
}  // namespace ibwsd::sim
