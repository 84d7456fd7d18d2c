#pragma once

#include "provider/transport/rdma/cm/cm_listener.hpp"

namespace ibwsd {

class Engine;

// Makes a listening TCP socket reachable by the transports. It holds a CmListener for RDMA, and an
// advertisement for this host's clients. The sockets accepted from it share it, since their
// requests may come after the listener has been closed.
class Listener final : public RequestSource {
 public:
  // Null if the socket has no IP address.
  static std::shared_ptr<Listener> create(int fd, int backlog);
  Listener(const ListenAddress& address, int backlog) : address_(address), backlog_(backlog) {}
  ~Listener();

  const ListenAddress& address() const override { return address_; }
  bool holds_cm_listener() const override;
  // Whether this process holds the CM listener. From the first call on it does, or stands by to.
  // These two may wait for the service thread.
  bool receives_requests() override;
  // For a process that is about to lose the right to open the CM listener.
  void take_cm_listener();

 private:
  Engine* join();

  ListenAddress address_;
  int backlog_;
  PrivateFd advertisement_;
  std::atomic<Engine*> joined_ = nullptr;  // After fork it differs from the child's own engine.
  CmListener* cm_listener_ = nullptr;
  std::atomic<Deadline> next_try_{};
};

}  // namespace ibwsd
