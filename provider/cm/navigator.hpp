#pragma once

#include <list>

#include "provider/cm/connector.hpp"
#include "provider/cm/rail_book.hpp"

namespace ibwsd {

// Keeps one connection on the best link that there is: it finds the first, another when that
// breaks, and the way back. It lives from the first request for a link until none can come any
// more. The client does what can wait; either end does what cannot. Service thread only.
class Navigator final : public SessionOwner {
 public:
  Navigator(Switchboard& board, std::shared_ptr<Connection> connection);

  // The client wants a link, now or as soon as its path is clear.
  void offload();
  void on_door_request(std::unique_ptr<CmId> id, const Request& request);
  void on_desk_request(std::unique_ptr<CmId> id, const Request& request);
  // Something about the connection changed that may have to be followed.
  void review();
  void on_rails_changed(bool one_came_up);
  // It has a link, or is making one.
  bool busy() const { return active_ != nullptr; }
  void describe(ibwsd_info& info);

  void on_established(Session& session) override;
  void on_peer_moved(Session& session) override;
  void on_migrated() override;
  void on_paths_changed() override;
  void on_rail_message(const RailMessage& message) override;
  void on_close_asked(Session& session) override;
  void on_ended(Session& session, const Ending& ending) override;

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
                    const std::optional<Token>& pass);
  void await_clearance();
  void start_calling();
  void call_next();
  void on_set_up_failed(const Ending& ending);
  void on_carrying();
  void tell_rails(bool everything);
  void fall_back(const Ending& ending);
  void retire_if_done(ibwsd_reason obstacle);
  void retire();
  DeskCall desk_call(const RailPair& rails) const;
  RailPair hosts() const;

  // From link to link (navigator_failover.cpp).
  void accept_spare(std::unique_ptr<CmId> id, const Request& request);
  void call_for_spare(const RailPair& rails);
  void drop_spare();
  void on_spare_ended(const Ending& ending);
  void move_to_spare();
  void on_link_lost(const Ending& ending);
  void knock_unless_queued();
  void start_round();
  void search();
  void end_round();
  void plan();
  void wish_for(const std::optional<RailPair>& rails);
  bool lost() const { return search_ && active_->ended(); }

  Switchboard& board_;
  std::shared_ptr<Connection> connection_;
  bool is_client_;
  Token pass_{};  // Set with the rails of this end.
  RailBook book_;

  std::shared_ptr<Session> active_;
  std::shared_ptr<Session> spare_;
  std::optional<RailPair> called_;  // The spare's rails, if this end asked for it.
  // Links that the stream has left. To hang up before the peer has followed would look like death.
  std::vector<std::shared_ptr<Session>> former_;
  bool carrying_ = false;
  bool retired_ = false;
  bool report_due_ = false;

  std::list<RailPair> untried_;
  bool at_desk_ = false;
  bool cleared_ = false;  // The hold-down is over, and the program has yet to use the socket.
  std::optional<Deadline> troubled_at_;
  Quarantine::Ticket clearance_;
  std::optional<RailPair> wish_;
  bool away_ = false;
  bool home_up_ = true;

  std::optional<Search> search_;
  int quick_losses_ = 0;
  Deadline last_loss_;
  EventLoop::Timer pause_{board_.loop()};
  EventLoop::Timer patience_{board_.loop()};
};

}  // namespace ibwsd
