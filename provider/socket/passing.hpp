#pragma once

#include <optional>

#include "provider/socket/socket_lock.hpp"
#include "provider/socket/ticket.hpp"
#include "provider/support/clock.hpp"

namespace ibwsd {

// Keeps a socket that has crossed SCM_RIGHTS on the kernel until one process alone holds it.
class Passing {
 public:
  explicit Passing(Socket& socket) : socket_(socket) {}

  // Call before the socket returns to the kernel.
  void before_sending();
  void on_received(const Ticket& ticket);

  // A process that shares no OwnerRecord with this one may hold the socket.
  bool has_strangers() const SOCKET_LOCKED { return ticket_.has_value(); }
  // Call when the socket is used.
  void look_for_strangers(Deadline now) SOCKET_LOCKED;
  // No process that shares an OwnerRecord with this one holds it any more.
  void on_last_close() SOCKET_LOCKED;

 private:
  Socket& socket_;
  std::optional<Ticket> ticket_ SOCKET_GUARDED;
  bool gives_ticket_back_ SOCKET_GUARDED = true;
  Deadline next_look_ SOCKET_GUARDED;
};

}  // namespace ibwsd
