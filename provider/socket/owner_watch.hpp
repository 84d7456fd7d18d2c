#pragma once

#include "provider/socket/socket_lock.hpp"

namespace ibwsd {

// Serves an epoll set in a former owner of a socket that cannot do without a link. The next owner
// sets one up whoever waits, and the set would not hear of its bytes. So the socket is taken back
// once that owner leaves them unread, or is stopped.
class OwnerWatch {
 public:
  explicit OwnerWatch(Socket& socket) : socket_(socket) {}

  // Call as the stream goes to another holder.
  void on_stream_lost() SOCKET_LOCKED;
  void after_fork_in_child() SOCKET_LOCKED { is_due_ = false; }

 private:
  bool is_needed() const SOCKET_LOCKED;
  void look_later() SOCKET_LOCKED;

  Socket& socket_;
  bool is_due_ SOCKET_GUARDED = false;
};

}  // namespace ibwsd
