#pragma once

#include <list>

#include "provider/transport/rdma/cm/connector.hpp"
#include "provider/transport/rdma/path/failback_policy.hpp"
#include "provider/transport/rdma/path/failover_search.hpp"
#include "provider/transport/rdma/path/refusal_streak.hpp"

namespace ibwsd {

// The streams that a path manager finds queue pairs for.
class PathUser {
 public:
  // As QpEndpointOwner's.
  virtual uint32_t thread() const = 0;
  virtual void on_path_found() = 0;
  // PathManager::active() takes new streams.
  virtual void on_up() = 0;
  // It has stopped, and another is sought. The streams that cannot move end here.
  virtual void on_lost(const Ending& ending) = 0;
  // No other has been found in this time.
  virtual void on_stalled(Duration searched) = 0;
  // A better one is ready, and the present one still works. Run `move` when it suits.
  virtual void prepare_move(EventLoop::Task move) = 0;
  // PathManager::active() is another now.
  virtual void on_moving() = 0;
  // There is no queue pair, and none is sought.
  virtual void on_down(const Ending& ending) = 0;
  virtual void on_paths_changed() = 0;
  virtual void on_message(const GroupMessage& message) = 0;
  virtual bool has_streams() const = 0;

 protected:
  ~PathUser() = default;
};

// Keeps one link group on the best queue pair that there is. Service thread only.
//
// Only the client sets up a first queue pair, a standby or the way home. After a fault both ends
// look for another.
class PathManager final : public QpEndpointOwner {
 public:
  enum class State {
    kDown,
    kConnecting,
    kUp,
    kLost,    // The queue pair has broken, and no other has taken over yet.
    kMoving,  // This end is on another, and the peer has yet to follow.
  };

  PathManager(CmContext& context, PathUser& user, Role role, std::string label,
              const Service& service);
  ~PathManager() { context_.rail_listener().remove(join_token_); }

  State state() const { return state_; }
  // Null in kDown.
  QpEndpoint* active() const { return active_.get(); }
  // The peer has told of its rails, so that it can be reached without its CM listener.
  bool knows_rails() const { return rails_.known(); }
  // These name the group at each end, once the peer is proven.
  bool has_join_token(const Token& token) const;
  const Token& peer_join_token() const { return rails_.peer_join_token(); }
  // Both lead to one process, by rails that have no port in common.
  bool runs_beside(const PathManager& other) const;
  void describe(ibwsd_info& info);
  // For a client, before it connects.
  void prefer_second_rail();

  // These three are for kDown.
  void connect_by_address(const Ends& ends, uint16_t rdma_port, rdma_port_space space,
                          std::shared_ptr<ConnectLimiter::Turn> turn);
  void connect_by_rails();
  void accept(std::unique_ptr<CmId> id, const Request& request,
              const std::optional<Token>& join_token);

  // The peer has shown that it holds a TCP connection, and may be told of this end's rails.
  void on_peer_proven();
  void on_rail_request(std::unique_ptr<CmId> id, const Request& request);
  void on_rails_changed(bool one_came_up);
  void shut_down(const Ending& ending);
  void give_up_search();

  uint32_t thread() const override { return user_.thread(); }
  void on_path_found() override { user_.on_path_found(); }
  void on_established(QpEndpoint& endpoint) override;
  void on_migrated() override;
  void on_paths_changed() override { user_.on_paths_changed(); }
  void on_rail_message(const RailMessage& message) override;
  void on_group_message(QpEndpoint& endpoint, const GroupMessage& message) override;
  void on_ended(QpEndpoint& endpoint, const Ending& ending) override;

 private:
  void transition(State to);
  bool is_client() const { return role_ == Role::kClient; }
  bool lost() const { return state_ == State::kLost; }
  RailRequest rail_request(const RailPair& rails) const;

  void connect_next_rails(const Ending& last);
  IpoibAddress ipoib_address_of(const Gid& own_rail);
  void tell_rails(bool everything);

  void accept_spare(std::unique_ptr<CmId> id, const Request& request);
  void connect_spare(const RailPair& rails);
  void drop_spare();
  void on_spare_established();
  void on_spare_ended(const Ending& ending);
  void move_to_spare();
  void on_peer_followed();
  void on_link_lost(const Ending& ending);
  void on_head_start_over();
  void start_round();
  void search();
  void plan();
  void want_spare(const std::optional<RailPair>& rails);

  CmContext& context_;
  PathUser& user_;
  const Role role_;
  const std::string label_;
  Service service_;
  State state_ = State::kDown;
  Token join_token_{};  // Set with the rails of this end.
  RailTable rails_;

  std::shared_ptr<QpEndpoint> active_;
  std::list<RailPair> untried_;  // In kConnecting.
  RefusalStreak refusals_;
  std::shared_ptr<QpEndpoint> spare_;
  std::optional<RailPair> spare_rails_;  // If this end asked for the spare.
  // Those that the group has left. To hang up before the peer has followed would look like death.
  std::vector<std::shared_ptr<QpEndpoint>> former_;

  HoldDown::Ticket hold_down_;
  std::optional<RailPair> wanted_;  // The spare for which the hold-down is awaited.
  FailoverSearch search_;
  FailbackPolicy failback_;
  EventLoop::Timer pause_{context_.loop()};
  EventLoop::Timer head_start_{context_.loop()};
};

}  // namespace ibwsd
