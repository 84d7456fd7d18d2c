// A Socket on a real TCP connection, with a transport that the test plays.
#include "provider/socket/socket.hpp"

#include <gtest/gtest.h>

#include "provider/support/rules.hpp"
#include "provider/transport/kernel/relay.hpp"
#include "tests/provider/running_loop.hpp"

// A relay calls this before it does anything else, and no other code in this program does.
extern "C" pid_t setsid() noexcept {
  _exit(1);
}

namespace ibwsd {
namespace {

class SocketWithoutLink : public testing::Test, public SocketHost, Transport {
 protected:
  void SetUp() override {
    static const Rules no_rules({}, {});
    loaded_rules = &no_rules;
    loaded_settings = {.cm_retry = 1};
    const PrivateFd listener(socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_storage address = Endpoint{.family = AF_INET, .address = {127, 0, 0, 1}}.to_sockaddr();
    ASSERT_EQ(bind(listener.get(), as_sockaddr(address), sizeof(sockaddr_in)), 0);
    ASSERT_EQ(listen(listener.get(), 1), 0);
    server_address_ = *Endpoint::local_of(listener.get());
    address = server_address_.to_sockaddr();
    ASSERT_EQ(connect(client_.get(), as_sockaddr(address), sizeof(sockaddr_in)), 0);
    server_ = PrivateFd(accept(listener.get(), nullptr, nullptr));
    socket_ = std::make_shared<Socket>(*this, client_.get(), true);
  }
  void TearDown() override {
    socket_->teardown.close();
    loaded_settings = {};
  }

  int connect_socket(bool in_progress = false) {
    return socket_->offload.on_connect(server_address_, in_progress);
  }
  IoResult send_byte() {
    const std::array<std::byte, 1> byte{};
    IoCursor from(byte);
    return socket_->io.send(from, 0);
  }
  uint32_t reason() {
    ibwsd_info info{};
    EXPECT_TRUE(socket_->stats.describe(info));
    return info.reason;
  }
  TransportUser& user() { return socket_->link; }

  Result<Services*> start_services() override {
    // Like the loop, it outlives the test.
    static Services* const services = new Services(loop());
    return services;
  }
  Result<Transport*> open(ibwsd_link /*kind*/) override {
    return has_device_ ? Result<Transport*>(static_cast<Transport*>(this)) : make_error(ENODEV, "");
  }
  bool finds_local_peer(const Flow& /*flow*/) override { return false; }
  void announce(const Refusal& /*refusal*/) override {}
  void withdraw_refusal(const Flow& /*flow*/) override {}
  ibwsd_reason find_local_refusal(const Flow& /*flow*/) override { return IBWSD_REASON_NONE; }
  void request_link(const LinkRequest& request) override { requests_.push_back(request.flow); }
  void cancel(const LinkRequest& /*request*/) override { ++cancels_; }

  PrivateFd client_{socket(AF_INET, SOCK_STREAM, 0)};
  PrivateFd server_;
  Endpoint server_address_;
  std::shared_ptr<Socket> socket_;
  bool has_device_ = true;
  std::vector<Flow> requests_;
  int cancels_ = 0;
};

TEST_F(SocketWithoutLink, AsksOnceAndSendsByTheKernelMeanwhile) {
  ASSERT_EQ(connect_socket(), 0);
  EXPECT_EQ(send_byte(), 1);
  EXPECT_EQ(send_byte(), 1);
  ASSERT_EQ(requests_.size(), 1);
  EXPECT_EQ(requests_[0].ends.peer, server_address_);
  EXPECT_EQ(reason(), IBWSD_REASON_SETTING_UP);
  EXPECT_EQ(user().carrier(), TransportUser::Carrier::kAnchor);
}

TEST_F(SocketWithoutLink, PassesThroughOnlyAfterAFinalFailure) {
  connect_socket();
  user().handle(SetupFailed{IBWSD_REASON_SA_FAILED, "", true});
  EXPECT_EQ(reason(), IBWSD_REASON_SA_FAILED);
  EXPECT_EQ(send_byte(), 1);
  user().handle(SetupFailed{IBWSD_REASON_PEER_REFUSED});
  EXPECT_EQ(reason(), IBWSD_REASON_PEER_REFUSED);
  EXPECT_EQ(send_byte(), kAskKernel);
}

TEST_F(SocketWithoutLink, PassesThroughWithoutADevice) {
  has_device_ = false;
  connect_socket();
  EXPECT_TRUE(socket_->passthrough());
  EXPECT_EQ(reason(), IBWSD_REASON_NO_DEVICE);
}

TEST_F(SocketWithoutLink, ShutdownCancelsTheRequest) {
  connect_socket();
  EXPECT_EQ(socket_->io.shut_down(SHUT_WR), std::nullopt);
  EXPECT_EQ(cancels_, 1);
  EXPECT_EQ(user().obstacle(), IBWSD_REASON_CLOSING);
}

TEST_F(SocketWithoutLink, ShortConnectionsCountThoughTheyAreShutDownFirst) {
  loaded_settings.offload_after = std::chrono::hours(1);
  for (int count = 0; count < 1000 && short_flows.threshold(Clock::now()) == 0; ++count) {
    socket_->teardown.close();
    socket_ = std::make_shared<Socket>(*this, client_.get(), true);
    connect_socket();
    ASSERT_EQ(send_byte(), 1);
    socket_->io.shut_down(SHUT_WR);
  }
  EXPECT_GT(short_flows.threshold(Clock::now()), 0);
}

TEST_F(SocketWithoutLink, AWritePastTheHooksIsAnObstacle) {
  connect_socket();
  ASSERT_EQ(send_byte(), 1);
  EXPECT_EQ(user().obstacle(), IBWSD_REASON_NONE);
  ASSERT_EQ(write(client_.get(), "x", 1), 1);
  EXPECT_EQ(user().obstacle(), IBWSD_REASON_UNSEEN_IO);
}

TEST_F(SocketWithoutLink, AnExitAfterTheCloseLeavesTheStreamToTheOtherHolder) {
  connect_socket();
  std::vector<OwnerRecord> records = OwnerRecord::create(1, 1);
  ASSERT_EQ(records.size(), 1);
  OwnerRecord record = records.front();
  {
    const SocketLock lock(*socket_);
    socket_->ownership.add_holder(records);
  }
  socket_->teardown.close();
  record.release_spilled();
  socket_->teardown.start_exit(ExitKind::kExit);
  EXPECT_TRUE(record.spilled());
  EXPECT_EQ(record.holders(), 1);
  EXPECT_EQ(record.bar(), IBWSD_REASON_NONE);
}

TEST_F(SocketWithoutLink, StrictHoldsSendsAndThenFails) {
  loaded_settings.strict = true;
  socket_ = std::make_shared<Socket>(*this, client_.get(), true);
  ASSERT_EQ(connect_socket(true), 0);
  EXPECT_EQ(send_byte(), -EAGAIN);
  EXPECT_EQ(KernelAnchor(server_.get()).unread(), 0);
  user().handle(SetupFailed{IBWSD_REASON_SA_FAILED});
  EXPECT_EQ(send_byte(), -EHOSTUNREACH);
}

TEST_F(SocketWithoutLink, ASendIsWholeUnlessBytesAreQueuedOrTheWindowIsTooSmall) {
  KernelAnchor anchor(client_.get());
  EXPECT_TRUE(anchor.sends_whole(ReplayHeader::kSize));
  EXPECT_FALSE(anchor.sends_whole(1 << 30));
  const std::vector<char> bytes(1 << 20);
  ASSERT_EQ(send(client_.get(), bytes.data(), 1, MSG_MORE), 1);
  EXPECT_FALSE(anchor.sends_whole(1));
  anchor.push();
  EXPECT_TRUE(anchor.sends_whole(1));
  while (send(client_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT) > 0) {
  }
  EXPECT_FALSE(anchor.sends_whole(1));
}

TEST_F(SocketWithoutLink, ARelayThatDiesAtOnceResetsTheProgram) {
  KernelAnchor anchor(client_.get());
  Stream stream(anchor, 0, 0, Stream::Carriers::kAny);
  const Result<PrivateFd> substitute = start_relay(stream, anchor, true);
  ASSERT_TRUE(substitute);
  char byte = 0;
  EXPECT_EQ(read(substitute->get(), &byte, 1), -1);
  EXPECT_EQ(errno, ECONNRESET);
}

}  // namespace
}  // namespace ibwsd
