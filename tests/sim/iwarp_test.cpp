// For a fabric with --iwarp.

#include "tests/sim/cm_harness.hpp"

#include "provider/support/unique_fd.hpp"

namespace ibwsd::sim {
namespace {

constexpr const char* kIwarpAddress = "127.0.2.1";

// A TCP listener on the iWARP interface.
class Iwarp : public FabricTest {
 protected:
  Iwarp() {
    Where own(kIwarpAddress, 0);
    socklen_t size = sizeof(sockaddr_in);
    require(bind(tcp_.get(), own.get(), size) == 0 && listen(tcp_.get(), 8) == 0, "listen");
    require(getsockname(tcp_.get(), own.get(), &size) == 0, "getsockname");
    port_ = ntohs(reinterpret_cast<sockaddr_in*>(own.get())->sin_port);
  }

  bool tcp_is_reached() const {
    const UniqueFd client(socket(AF_INET, SOCK_STREAM, 0));
    return ::connect(client.get(), Where(kIwarpAddress, port_).get(), sizeof(sockaddr_in)) == 0;
  }

  UniqueFd tcp_{socket(AF_INET, SOCK_STREAM, 0)};
  uint16_t port_ = 0;
  Channel channel_;
};

TEST_F(Iwarp, AListenerThatCoversTheDeviceTakesTheTcpPort) {
  for (const char* address : {kIwarpAddress, "0.0.0.0", "::"}) {
    Id listener = channel_.listen(address, 8, port_);
    EXPECT_FALSE(tcp_is_reached()) << address;
    EXPECT_EQ(status_number("iwarp_listeners"), 1);
    listener.reset();
    EXPECT_TRUE(tcp_is_reached()) << address;
  }
}

TEST_F(Iwarp, AListenerOnAnotherDeviceOrAMereBindDoesNot) {
  const Id elsewhere = channel_.listen("127.0.0.1", 8, port_);
  const Id bound = channel_.create_id();
  ASSERT_EQ(bind_to(bound, kIwarpAddress, port_), 0);
  EXPECT_EQ(bound->verbs->device->transport_type, IBV_TRANSPORT_IWARP);
  EXPECT_TRUE(tcp_is_reached());
  EXPECT_EQ(status_number("iwarp_listeners"), 0);
}

}  // namespace
}  // namespace ibwsd::sim
