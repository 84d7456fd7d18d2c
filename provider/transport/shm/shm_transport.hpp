#pragma once

#include "provider/transport/shm/shm_peer_table.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// Gets links over shared memory. A client advertises itself, and its server offers it the link.
// They find each other through the runtime directory if the SYN has a mark, and else by addresses.
class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(EventLoop& loop) : loop_(loop), peers_(loop) {}

  // The advertisement lasts while any process has the descriptor that this gives.
  static PrivateFd announce_listener(int fd, const Endpoint& local, uint64_t network);
  // Whether a client that is about to connect should mark its SYN.
  static bool may_be_in_container(const Endpoint& server);
  // A client looks for a listener that runs ibwsd, and a server for its client.
  static bool finds_peer(const Flow& flow);
  void request_link(const LinkRequest& request) override;
  void cancel(const LinkRequest& request) override;
  // For the service thread.
  ShmPeerTable& peers() { return peers_; }

 private:
  void call_client(const LinkRequest& request);
  void advertise(const LinkRequest& request);

  EventLoop& loop_;
  ShmPeerTable peers_;
};

}  // namespace ibwsd
