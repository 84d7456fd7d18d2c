#pragma once

#include "provider/transport/rdma/group/link_group.hpp"

namespace ibwsd {

// Finds the link group whose peer holds the other end of a client's connection, and has one made
// if need be. Service thread only.
class GroupFinder {
 public:
  class Owner {
   public:
    virtual void on_path_found() = 0;
    // The group is up. If its peer refuses the connection, call on_refused().
    virtual void on_group_found(std::shared_ptr<LinkGroup> group) = 0;
    // The kind is kFinal or kPassing.
    virtual void on_no_group(const Ending& ending) = 0;

   protected:
    ~Owner() = default;
  };
  struct History {
    // The group that carried the stream until a fault. Its rails are tried first, since the CM
    // listener may be gone, or on the rail that failed.
    std::shared_ptr<LinkGroup> last_group;
    // The socket's next owner may have yet to open a CM listener.
    bool peer_changes_owner = false;
  };

  GroupFinder(GroupTable& table, Owner& owner, const Ends& ends, const GroupKey& key,
              History history);
  GroupFinder(const GroupFinder&) = delete;

  void start();
  void on_refused(const Ending& ending);
  // Call before it is destroyed. The owner hears no more.
  void stop();

  // From the group that it waits for.
  void on_path_found() { owner_.on_path_found(); }
  void on_group_up();
  void on_group_down(const Ending& ending);

 private:
  // How the group at hand was come by.
  enum class Source { kLastGroup, kListed, kFounded, kStandby };

  void look();
  bool take_listed();
  void found_group(Source source);
  void await(std::shared_ptr<LinkGroup> group, Source source);
  void stop_waiting();
  void on_no_answer();
  void ask_standby();
  void on_standby_down(const Ending& ending);
  void ask_again();
  void on_no_listener(const Ending& ending);
  void wait_out(const std::string& detail);
  void look_again(uint16_t rdma_port);
  bool was_redirected() const { return key_.rdma_port != ends_.peer.port; }

  GroupTable& table_;
  Owner& owner_;
  const Ends ends_;
  const History history_;
  GroupKey key_;
  std::shared_ptr<ConnectLimiter::Turn> turn_;
  std::shared_ptr<LinkGroup> group_;
  Source source_ = Source::kListed;
  int attempts_ = 0;
  Duration waited_{};
  EventLoop::Timer pause_;
};

}  // namespace ibwsd
