#pragma once

#include <list>

#include "provider/transport/rdma/cm/connector.hpp"
#include "provider/transport/rdma/path/failback_policy.hpp"
#include "provider/transport/rdma/path/failover_search.hpp"

namespace ibwsd {

// Keeps one connection on the best RDMA link that there is. Service thread only.
//
// It lives from the first request for a link until none can come any more. Only the client sets up
// a first link, a standby or the way home. After a fault both ends look for another link.
class PathManager final : public QpEndpointOwner {
 public:
  PathManager(CmContext& context, LinkRequest request);

  // ---- The socket's calls; see Transport.
  // The client wants a link, now or when the hold-down is over.
  void connect();
  void cancel(ibwsd_reason reason);
  void on_stream_arrived();
  void set_keepalive(std::optional<Duration> period);
  void describe(ibwsd_info& info);

  // ---- The peer's requests, at the CmListener and at the RailListener.
  void on_address_request(std::unique_ptr<CmId> id, const Request& request);
  void on_rail_request(std::unique_ptr<CmId> id, const Request& request);
  // It has a link, or is making one.
  bool busy() const { return active_ != nullptr; }
  void on_rails_changed(bool one_came_up);

  void on_established(QpEndpoint& endpoint) override;
  void on_peer_moved(QpEndpoint& endpoint) override;
  void on_migrated() override;
  void on_paths_changed() override;
  void on_rail_message(const RailMessage& message) override;
  void on_close_asked(QpEndpoint& endpoint) override;
  void on_ended(QpEndpoint& endpoint, const Ending& ending) override;

 private:
  enum class State { kOnAnchor, kOnLink, kRetired };

  void transition(State to);
  bool on_link() const { return state_ == State::kOnLink; }
  bool is_client() const { return request_.flow.role == Role::kClient; }
  // The stream's link has broken, and no other has taken over yet.
  bool lost() const { return search_.under_way() && active_->ended(); }
  RailRequest rail_request(const RailPair& rails) const;
  RailPair hosts() const;

  // From the anchor to a link and back.
  void accept_first(std::unique_ptr<CmId> id, const Request& request,
                    const std::optional<Token>& join_token);
  void await_hold_down();
  void start_connecting();
  void connect_next();
  void check_obstacle();
  void on_set_up_failed(const Ending& ending);
  void on_left_anchor();
  void tell_rails(bool everything);
  void fall_back(const Ending& ending);
  void retire_if_done(ibwsd_reason obstacle);
  void retire();

  // From link to link.
  void accept_spare(std::unique_ptr<CmId> id, const Request& request);
  void connect_spare(const RailPair& rails);
  void drop_spare();
  void on_spare_ended(const Ending& ending);
  void move_to_spare();
  void on_link_lost(const Ending& ending);
  void on_head_start_over();
  void start_round();
  void search();
  void give_up_search();
  void plan();
  void want_spare(const std::optional<RailPair>& rails);

  CmContext& context_;
  const LinkRequest request_;
  TransportUser& user_ = *request_.user;
  State state_ = State::kOnAnchor;
  Token join_token_{};  // Set with the rails of this end.
  RailTable rails_;
  std::optional<Duration> keepalive_;
  bool report_due_ = false;

  std::shared_ptr<QpEndpoint> active_;
  std::shared_ptr<QpEndpoint> spare_;
  std::optional<RailPair> spare_rails_;  // If this end asked for the spare.
  // Links that the stream has left. To hang up before the peer has followed would look like death.
  std::vector<std::shared_ptr<QpEndpoint>> former_;

  // For the first link.
  std::list<RailPair> untried_;
  bool by_rail_ = false;
  bool passed_on_ = false;  // The last link ended by agreement.
  bool cleared_ = false;    // The hold-down is over, and the program has yet to use the socket.
  std::optional<Deadline> troubled_at_;

  HoldDown::Ticket hold_down_;
  std::optional<RailPair> wanted_;  // The spare for which the hold-down is awaited.
  FailoverSearch search_;
  FailbackPolicy failback_;
  EventLoop::Timer pause_{context_.loop()};
  EventLoop::Timer head_start_{context_.loop()};
};

}  // namespace ibwsd
