#pragma once

#include "provider/transport/rdma/cm/qp_endpoint.hpp"

namespace ibwsd {

// A request to the peer's RailListener, which needs no IP address.
struct RailRequest {
  RailPair rails;
  Fabric fabric;
  uint16_t port = 0;
  Token own_join_token{};
  Token peer_join_token{};
  bool spare = false;
  // The stream is stalled, and must not wait for a query about an alternate.
  bool urgent = false;
};

// The connecting side's set-up: address, primary path, alternate path, REQ, REP, RTU.
class Connector final : public QpEndpoint {
 public:
  using QpEndpoint::QpEndpoint;

  // With `peer_changes_owner`, the next owner may have yet to open a CM listener.
  void connect_by_address(int attempts, bool peer_changes_owner);
  void connect_by_rail(const RailRequest& call);
  bool awaits_reply() const override { return awaits_reply_ && !established_; }

 private:
  void resolve_address();
  bool resolve(sockaddr_storage source, sockaddr_storage destination);
  // For what may work another time, and for what will not.
  void fail(ibwsd_reason reason, const std::string& detail);
  void give_up(ibwsd_reason reason, const std::string& detail);
  void on_event(const CmEvent& event);
  void on_address_resolved();
  void on_route_resolved();
  void find_alternate();
  void send_request();
  void on_reply(const CmEvent& event);
  std::optional<Route> take_failover_answer(const Reply& reply);
  void on_rejected(const CmEvent& event);
  void on_no_answer();
  // The peer has refused for a cause that should pass.
  void wait_out(const std::string& detail);
  void ask_again(Duration delay, uint16_t rdma_port);

  std::optional<RailRequest> by_rail_;
  uint16_t rdma_port_ = 0;
  Request request_;
  std::optional<uint8_t> other_port_;
  int attempts_ = 0;
  bool peer_changes_owner_ = false;
  int most_attempts_ = 1;
  Duration waited_{};
  bool awaits_reply_ = false;
};

}  // namespace ibwsd
