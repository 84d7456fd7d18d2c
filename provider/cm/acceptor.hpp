#pragma once

#include "provider/cm/session.hpp"

namespace ibwsd {

void reject(const CmId& id, const Rejection& rejection);

// The accepting side's set-up, from a fetched REQ to RTU.
class Acceptor final : public Session {
 public:
  static void start(Switchboard& board, const std::shared_ptr<Connection>& connection,
                    std::unique_ptr<CmId> id, const Request& request);
  using Session::Session;

  void on_first_message() override;

 private:
  void decide_failover(const Request& request);
  void send_reply(const std::optional<Route>& alternate);
  void on_giving_up(ibwsd_reason reason) override;
  void on_event(const CmEvent& event);

  Reply reply_;
};

}  // namespace ibwsd
