#pragma once

#include "provider/cm/switchboard.hpp"
#include "provider/cm/wire.hpp"
#include "provider/socket/connection.hpp"

namespace ibwsd {

// How long a link may stay unproven while another request wants its place. It is longer than the
// client's wait for the REP, so that a lost one is the client's to notice and to ask for again.
inline constexpr Duration kProofTimeout = 2 * kRequestTimeout;

// One attempt to give a connection a link, and then that link's life: what both sides do alike.
// Service thread only.
class Session : public LinkOwner, public std::enable_shared_from_this<Session> {
 public:
  Session(Switchboard& board, std::shared_ptr<Connection> connection)
      : board_(board), connection_(std::move(connection)), timer_(board.loop()) {}
  virtual ~Session();

  // Something about the connection changed that the session may have to follow.
  void review();
  void describe(ibwsd_info& info);
  bool carries() { return attached_ && connection_->offloaded(); }
  // Another request has come for the connection, so one of the two may be false.
  void contest() { contested_ = true; }
  void on_device_event(ibv_event_type type);

  void on_link_ended(bool fault, const std::string& detail) override;
  void on_first_message() override {}
  void on_path_message(const PathMessage& message) override;

 protected:
  // Makes the queue pair. These three end the session if they give false.
  bool create_link();
  bool attach(const Secrets& secrets);
  // Brings the queue pair to RTS, with the alternate loaded if there is one.
  bool make_ready(const std::optional<Route>& alternate);
  // Call when the REP has been sent or received.
  void await_proof();
  void on_established();
  // For the events that mean the same on both sides.
  void on_cm_failure(const CmEvent& event);
  rdma_conn_param parameters(std::span<const std::byte> private_data) const;
  static Token random_token();
  // The session ends before the link is established.
  virtual void on_giving_up(ibwsd_reason /*reason*/) {}
  void drop_link();
  void end(ibwsd_reason reason, const std::string& detail, bool fault = false);

  Switchboard& board_;
  std::shared_ptr<Connection> connection_;
  Adapter* adapter_ = nullptr;
  std::unique_ptr<CmId> id_;
  Route route_;
  ibwsd_apm apm_state_ = IBWSD_APM_OFF;  // While there is no `apm_`.
  PathResolver::Ticket query_;
  EventLoop::Timer timer_;
  bool established_ = false;
  bool ended_ = false;

 private:
  Status move_qp(ibv_qp_state state);

  std::unique_ptr<RdmaLink> link_;
  std::unique_ptr<Apm> apm_;
  uint8_t ack_timeout_ = 0;
  bool attached_ = false;
  bool contested_ = false;
  int proof_periods_ = 0;
};

}  // namespace ibwsd
