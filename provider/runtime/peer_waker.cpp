#include "provider/runtime/peer_waker.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <bit>

#include "provider/support/cancellation.hpp"
#include "provider/support/exposed_socket.hpp"

namespace ibwsd {
namespace {

// Whatever the peer has passed, this neither blocks nor raises a signal.
bool send_byte(int socket) {
  return send(socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
}

}  // namespace

PeerWaker::~PeerWaker() {
  adopted_ -= std::popcount(known());
}

bool PeerWaker::adopt(int index, PrivateFd socket) {
  const WakeMask bit = index < kWakeSockets ? WakeMask{1} << index : 0;
  if ((bit & ~offered_) == 0 || (socket && !is_unix_socket(socket.get(), SOCK_STREAM))) {
    return false;
  }
  offered_ |= bit;
  if (socket && adopted_ < getdtablesize() / 8 && !descriptors_are_scarce()) {
    ++adopted_;
    stop_receiving(socket.get());
    sockets_[index] = std::move(socket);
    known_ |= bit;
  }
  return true;
}

void PeerWaker::wake(WakeMask whom) const {
  const NoCancellation no_cancellation;
  bool by_service = (whom & kWakeService) != 0;
  for (WakeMask left = whom & ~kWakeService; left != 0; left &= left - 1) {
    by_service = !send_byte(sockets_[std::countr_zero(left)].get()) || by_service;
  }
  if (by_service) {
    send_byte(service());
  }
}

}  // namespace ibwsd
