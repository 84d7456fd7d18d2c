#pragma once

#include "provider/transport/rdma/verbs/cm_channel.hpp"

namespace ibwsd {

// Where a listener takes REQs. Port 0 picks a free one.
struct ListeningPoint {
  sockaddr_storage address;
  bool ipv6_only = false;
  rdma_port_space space = RDMA_PS_TCP;
};

// Keeps one identifier listening for REQs, even across the removal of its device.
// It never listens on an iWARP device, which would take the TCP port of the same number from the
// kernel. Service thread only.
class ListeningId {
 public:
  // The code with which listen() refuses an address that is, or includes, an iWARP device's.
  static constexpr int kCoversIwarp = EPROTONOSUPPORT;

  // The handler's events all have a request.
  ListeningId(CmChannel& channel, const ListeningPoint& point, CmId::Handler handler)
      : channel_(channel), point_(point), handler_(std::move(handler)) {}

  Status listen();
  // The port that was picked is known after a refusal with kCoversIwarp too.
  uint16_t port() const;
  // An iWARP device that the host gains would join this listener.
  bool on_every_device() const;

 private:
  void on_event(CmEvent& event);
  void listen_again(Duration pause);

  CmChannel& channel_;
  ListeningPoint point_;
  CmId::Handler handler_;
  std::unique_ptr<CmId> id_;
  EventLoop::Timer retry_{channel_.loop()};
};

}  // namespace ibwsd
