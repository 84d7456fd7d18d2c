#pragma once

#include "provider/cm/session.hpp"

namespace ibwsd {

// The connecting side's set-up: address, primary path, alternate path, REQ, REP, RTU.
class Connector final : public Session {
 public:
  static void start(Switchboard& board, const std::shared_ptr<Connection>& connection);
  using Session::Session;

 private:
  void resolve_address();
  void on_event(const CmEvent& event);
  void on_address_resolved();
  void on_route_resolved();
  void find_alternate();
  void send_request();
  void on_reply(const CmEvent& event);
  std::optional<Route> take_failover_answer(const Reply& reply);
  void on_rejected(const CmEvent& event);
  // Sends the request again after `delay`, or gives up with `reason`.
  void try_again(Duration delay, ibwsd_reason reason, const std::string& detail);

  Ends ends_;
  uint16_t rdma_port_ = 0;
  Request request_;
  std::optional<uint8_t> other_port_;
  int attempts_ = 0;
};

}  // namespace ibwsd
