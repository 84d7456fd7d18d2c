#pragma once

#include "provider/transport/rdma/cm/qp_endpoint.hpp"

namespace ibwsd {

// A request to the peer's RailListener.
struct RailRequest {
  RailPair rails;  // The GIDs, or the IP addresses if `fabric` is not InfiniBand.
  Fabric fabric;
  uint16_t port = 0;
  Token own_join_token{};
  Token peer_join_token{};
  bool spare = false;
  // The streams are stalled, and must not wait for a query about an alternate.
  bool urgent = false;
};

// The connecting side's set-up: address, primary path, alternate path, REQ, REP, RTU.
class Connector final : public QpEndpoint {
 public:
  using QpEndpoint::QpEndpoint;

  // Asks the process that has `rdma_port` for the connection with these ends.
  void connect_by_address(const Ends& ends, uint16_t rdma_port, rdma_port_space space,
                          std::shared_ptr<ConnectLimiter::Turn> turn);
  void connect_by_rail(const RailRequest& call);
  bool awaits_reply() const override { return awaits_reply_ && !established_; }

 private:
  void resolve_address();
  bool resolve(const sockaddr_storage& source, const sockaddr_storage& destination);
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
  void note_progress();

  std::optional<RailRequest> by_rail_;
  Ends ends_;
  uint16_t rdma_port_ = 0;
  rdma_port_space space_ = RDMA_PS_TCP;
  Request request_;
  std::optional<uint8_t> other_port_;

  bool awaits_reply_ = false;
};

}  // namespace ibwsd
