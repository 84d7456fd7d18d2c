#pragma once

#include "provider/cm/door.hpp"

namespace ibwsd {

class Engine;

// A listening TCP socket's hold on its door. The sockets accepted from it share the hold, since
// their requests may come after the listener has been closed.
class Listener {
 public:
  // Null if the socket has no IP address.
  static std::shared_ptr<Listener> create(int fd, int backlog);
  Listener(const DoorAddress& address, int backlog) : address_(address), backlog_(backlog) {}
  ~Listener();

  const DoorAddress& address() const { return address_; }
  // Whether this process holds the door. If not, it tries now and then to open it: its holder may
  // have gone. Waits for the service thread.
  bool hold_door();

 private:
  DoorAddress address_;
  int backlog_;
  // After fork these differ from the child's own engine.
  std::atomic<Engine*> holder_ = nullptr;
  std::atomic<Engine*> tried_with_ = nullptr;
  std::atomic<Deadline> next_try_{};
};

}  // namespace ibwsd
