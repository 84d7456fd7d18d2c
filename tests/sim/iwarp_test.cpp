// For a fabric with --iwarp.

#include "tests/sim/cm_harness.hpp"

namespace ibwsd::sim {
namespace {

constexpr const char* kIwarpAddress = "127.0.2.1";

// A TCP listener on the iWARP interface.
class Iwarp : public FabricTest {
 protected:
  Iwarp() {
    Where own(kIwarpAddress, 0);
    socklen_t size = sizeof(sockaddr_in);
    require(bind(tcp_, own.get(), size) == 0 && listen(tcp_, 8) == 0, "listen");
    require(getsockname(tcp_, own.get(), &size) == 0, "getsockname");
    port_ = ntohs(reinterpret_cast<sockaddr_in*>(own.get())->sin_port);
  }
  ~Iwarp() override { close(tcp_); }

  bool tcp_is_reached() const {
    const int client = socket(AF_INET, SOCK_STREAM, 0);
    const bool reached =
        ::connect(client, Where(kIwarpAddress, port_).get(), sizeof(sockaddr_in)) == 0;
    close(client);
    return reached;
  }

  int tcp_ = socket(AF_INET, SOCK_STREAM, 0);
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
