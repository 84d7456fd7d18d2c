#pragma once

#include "provider/socket/liveness.hpp"
#include "provider/socket/socket_lock.hpp"

namespace ibwsd {

// Does for an offloaded socket what the kernel's keep-alive timers would.
class LivenessMonitor {
 public:
  explicit LivenessMonitor(Socket& socket) : socket_(socket) {}

  std::optional<Duration> keepalive_period() const SOCKET_LOCKED;
  // TCP_USER_TIMEOUT, or the time for which Linux retransmits without it.
  Duration user_timeout() const SOCKET_LOCKED;

  void on_options_changed() SOCKET_LOCKED;
  void on_link_gone() SOCKET_LOCKED;
  // Call when a sender has found no room.
  void watch_window() SOCKET_LOCKED;
  // Call once in each of the stream's rest periods.
  void on_rest(bool was_busy) SOCKET_LOCKED;
  void reset() SOCKET_LOCKED { liveness_ = {}; }
  void after_fork_in_child() SOCKET_LOCKED { due_ = kNever; }

 private:
  void look_by(Deadline when) SOCKET_LOCKED;
  void look() SOCKET_LOCKED;

  Socket& socket_;
  Liveness liveness_ SOCKET_GUARDED;
  Deadline due_ SOCKET_GUARDED = kNever;
};

}  // namespace ibwsd
