#pragma once

#include <list>

#include "provider/transport/rdma/cm/connector.hpp"
#include "provider/transport/rdma/path/rail_table.hpp"

namespace ibwsd {

// Keeps one connection on the best link that there is: it finds the first, another when that
// breaks, and the way back. It lives from the first request for a link until none can come any
// more. The client does what can wait; either end does what cannot. Service thread only.
class PathManager final : public QpEndpointOwner {
 public:
  PathManager(CmContext& context, std::shared_ptr<Connection> connection);

  // The client wants a link, now or as soon as its path is clear.
  void offload();
  void on_address_request(std::unique_ptr<CmId> id, const Request& request);
  void on_rail_request(std::unique_ptr<CmId> id, const Request& request);
  // Something about the connection changed that may have to be followed.
  void review();
  void on_rails_changed(bool one_came_up);
  // It has a link, or is making one.
  bool busy() const { return active_ != nullptr; }
  void describe(ibwsd_info& info);

  void on_established(QpEndpoint& endpoint) override;
  void on_peer_moved(QpEndpoint& endpoint) override;
  void on_migrated() override;
  void on_paths_changed() override;
  void on_rail_message(const RailMessage& message) override;
  void on_close_asked(QpEndpoint& endpoint) override;
  void on_ended(QpEndpoint& endpoint, const Ending& ending) override;

 private:
  // The stream's link has broken, and no other has taken over yet.
  struct Search {
    Deadline since;
    RailPair failed;
    std::string detail;
    int rounds = 0;
  };

  // From the anchor to a link and back (navigator.cpp).
  void accept_first(std::unique_ptr<CmId> id, const Request& request,
                    const std::optional<Token>& join_token);
  void await_clearance();
  void start_calling();
  void call_next();
  void on_set_up_failed(const Ending& ending);
  void on_carrying();
  void tell_rails(bool everything);
  void fall_back(const Ending& ending);
  void retire_if_done(ibwsd_reason obstacle);
  void retire();
  RailRequest rail_request(const RailPair& rails) const;
  RailPair hosts() const;

  // From link to link (navigator_failover.cpp).
  void accept_spare(std::unique_ptr<CmId> id, const Request& request);
  void call_for_spare(const RailPair& rails);
  void drop_spare();
  void on_spare_ended(const Ending& ending);
  void move_to_spare();
  void on_link_lost(const Ending& ending);
  void probe_anchor_unless_queued();
  void start_round();
  void search();
  void end_round();
  void plan();
  void wish_for(const std::optional<RailPair>& rails);
  bool lost() const { return search_ && active_->ended(); }

  CmContext& context_;
  std::shared_ptr<Connection> connection_;
  bool is_client_;
  Token join_token_{};  // Set with the rails of this end.
  RailTable rails_;

  std::shared_ptr<QpEndpoint> active_;
  std::shared_ptr<QpEndpoint> spare_;
  std::optional<RailPair> called_;  // The spare's rails, if this end asked for it.
  // Links that the stream has left. To hang up before the peer has followed would look like death.
  std::vector<std::shared_ptr<QpEndpoint>> former_;
  bool carrying_ = false;
  bool retired_ = false;
  bool report_due_ = false;

  std::list<RailPair> untried_;
  bool by_rail_ = false;
  bool cleared_ = false;  // The hold-down is over, and the program has yet to use the socket.
  std::optional<Deadline> troubled_at_;
  HoldDown::Ticket clearance_;
  std::optional<RailPair> wish_;
  bool away_ = false;
  bool home_up_ = true;

  std::optional<Search> search_;
  int quick_losses_ = 0;
  Deadline last_loss_;
  EventLoop::Timer pause_{context_.loop()};
  EventLoop::Timer patience_{context_.loop()};
};

}  // namespace ibwsd
