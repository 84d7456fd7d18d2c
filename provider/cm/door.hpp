#pragma once

#include <functional>

#include "provider/fabric/cm_channel.hpp"
#include "provider/socket/connection.hpp"

namespace ibwsd {

struct DoorAddress {
  Endpoint endpoint;
  bool ipv6_only = false;
};

// A process that holds an accepted socket but not the door tells the door where to redirect to.
struct Claim {
  Ends ends;
  uint16_t rdma_port = 0;
};

// The RDMA listener that goes with a listening TCP address. An RDMA port has one listener, so one
// of the processes that share the address holds it. Service thread only.
class Door {
 public:
  struct Handlers {
    CmId::Handler on_request;
    std::function<void(const Claim&)> on_claim;
  };

  // Fails with EADDRINUSE while another process holds it.
  static Result<std::unique_ptr<Door>> open(EventLoop& loop, CmChannel& channel,
                                            const DoorAddress& address, Handlers handlers);
  // To whichever process holds the door.
  static void send_claim(const DoorAddress& address, const Claim& claim);

 private:
  void read_claims();

  Handlers handlers_;
  PrivateFd mailbox_;
  std::unique_ptr<EventLoop::Watch> watch_;
  std::unique_ptr<CmId> listener_;
};

// Listens at `address`; port 0 picks a free one.
Result<std::unique_ptr<CmId>> listen_for_requests(CmChannel& channel, const DoorAddress& address,
                                                  CmId::Handler handler);

}  // namespace ibwsd
