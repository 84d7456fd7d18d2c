#pragma once

#include "provider/transport/shm/shm_peer.hpp"

namespace ibwsd {

// The processes of this host to which this one has shared-memory links. Service thread only, but
// for the ShmListener.
class ShmPeerTable {
 public:
  explicit ShmPeerTable(EventLoop& loop) : loop_(loop) {}

  ShmListener& listener() { return listener_; }
  // For a server: offers a link to the client, whose advertisement it has seen.
  void offer_link(const LinkRequest& request, const FlowKey& flow, const ShmAddress& address);

 private:
  // A client goes by its ShmListener, and a server that has called by a serial number.
  using Key = std::tuple<uint32_t, pid_t, uint64_t>;

  Result<ShmPeer*> client_at(const FlowKey& flow, const ShmAddress& address);
  void on_caller(PrivateFd line);
  Result<ShmPeer*> add(const Key& key, Status (ShmPeer::*start)(PrivateFd), PrivateFd line);

  EventLoop& loop_;
  ShmListener listener_{loop_, [this](PrivateFd line) { on_caller(std::move(line)); }};
  std::unique_ptr<ShmHub> hub_;
  std::map<Key, std::shared_ptr<ShmPeer>> peers_;
  uint64_t callers_ = 0;
};

}  // namespace ibwsd
