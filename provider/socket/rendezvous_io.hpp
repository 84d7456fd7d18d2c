#pragma once

#include <functional>

#include "provider/socket/socket_lock.hpp"
#include "provider/stream/stream.hpp"
#include "provider/support/adaptive_choice.hpp"

namespace ibwsd {

// Serves large blocking calls by RDMA READ, from one program's buffer into the other's.
class RendezvousIo {
 public:
  explicit RendezvousIo(Socket& socket) : socket_(socket) {}

  // Copies whatever the peer does not read by RDMA.
  IoResult send(IoCursor& from, int flags);
  // Tells the peer that the program reads this much at a time.
  void send_hint(size_t size) SOCKET_LOCKED;
  // For a read that has found only the peer's RNDV_RTS. It drops the lock while it waits.
  IoResult receive(IoCursor& into) SOCKET_LOCKED;

 private:
  // False when the rest is to be copied.
  bool send_piece(IoCursor& from) SOCKET_LOCKED;
  size_t transfer(const std::function<bool(Stream&, Transfer&)>& begin,
                  void (RndvExchange::*cut_short)()) SOCKET_LOCKED;

  Socket& socket_;
  // Pinning a buffer costs more than copying it on some adapters, and less on others.
  AdaptiveChoice choice_ SOCKET_GUARDED{1};
};

}  // namespace ibwsd
