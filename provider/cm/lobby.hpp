#pragma once

#include <map>

#include "provider/cm/door.hpp"
#include "provider/cm/switchboard.hpp"
#include "provider/cm/wire.hpp"

namespace ibwsd {

// Where requests meet the accepted sockets that they are for. A request that comes first waits
// here, with no queue pair and no buffer, until a process has its socket.
class Lobby {
 public:
  explicit Lobby(Switchboard& board) : board_(board) {}

  // For the service thread. Each open_door() is matched by a close_door(), and the door lives
  // until then.
  Door& open_door(const DoorAddress& address, int backlog);
  void close_door(const DoorAddress& address);
  // Lets other processes have the doors. Those that this one could not open again it may keep.
  void leave_doors(bool even_for_good);
  // Has the door's holder, another process, send the request for `ends` here.
  void claim(const DoorAddress& address, const Ends& ends);

  // For any thread, with a connection's lock held or not.
  bool has_doors() const { return has_doors_; }
  void expect(const Ends& ends, std::weak_ptr<Connection> connection);
  void forget(const Ends& ends, const Connection& connection);

 private:
  struct UsedDoor {
    std::unique_ptr<Door> door;
    int users = 0;
    int backlog = 0;
  };
  struct Waiting {
    std::unique_ptr<CmId> id;
    Request request;
    Endpoint door;
    std::unique_ptr<EventLoop::Timer> expiry;
  };
  struct Redirect {
    explicit Redirect(EventLoop& loop) : expiry(loop) {}
    uint16_t rdma_port = 0;
    bool used = false;
    EventLoop::Timer expiry;
  };

  void turn_away(const Endpoint& door);
  void on_request(const Endpoint& door, CmEvent& event);
  void on_claim(const Claim& claim);
  void fetch(const Ends& ends);
  // False if the request has to wait.
  bool answer(const Ends& ends, Waiting& waiting);
  bool has_room_at(const Endpoint& door) const;
  void stop_waiting(const Ends& ends);

  Switchboard& board_;
  std::map<Endpoint, UsedDoor> doors_;
  std::map<Endpoint, std::unique_ptr<RequestListener>> side_doors_;
  std::map<Ends, Waiting> waiting_;
  std::map<Ends, Redirect> claims_;
  std::atomic<bool> has_doors_ = false;
  std::atomic<bool> anyone_waits_ = false;

  Mutex mutex_;  // Guards `accepted_`. Nothing is locked under it.
  std::map<Ends, std::pair<const Connection*, std::weak_ptr<Connection>>> accepted_;
};

}  // namespace ibwsd
