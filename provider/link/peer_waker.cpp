#include "provider/link/peer_waker.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <bit>

#include "provider/support/cancellation.hpp"
#include "provider/support/futex.hpp"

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

void PeerWaker::adopt(int index, PrivateFd socket) {
  const WakeMask bit = index < kWakeSockets ? WakeMask{1} << index : 0;
  if ((bit & ~known()) != 0 && socket && adopted_ < getdtablesize() / 8 &&
      !descriptors_are_scarce()) {
    ++adopted_;
    sockets_[index] = std::move(socket);
    known_ |= bit;
  }
}

void PeerWaker::wake(WakeMask whom) const {
  const NoCancellation no_cancellation;
  bool by_service = (whom & kWakeService) != 0;
  for (WakeMask left = whom & ~kWakeService; left != 0; left &= left - 1) {
    by_service = !send_byte(sockets_[std::countr_zero(left)].get()) || by_service;
  }
  if (by_service) {
    send_byte(service_.get());
  }
}

void DeferredWake::wake(std::atomic<uint32_t>* futex) {
  if (DeferredWake* held = this_thread.deferred_wake; held != nullptr && held->futex_ == nullptr) {
    held->futex_ = futex;
  } else {
    futex_wake_all(futex);
  }
}

void DeferredWake::wake(const std::shared_ptr<PeerWaker>& waker, WakeMask whom) {
  if (DeferredWake* held = this_thread.deferred_wake;
      held != nullptr && (!held->waker_ || held->waker_ == waker)) {
    held->waker_ = waker;
    held->whom_ |= whom;
  } else {
    waker->wake(whom);
  }
}

void DeferredWake::wake_now() {
  if (futex_ != nullptr) {
    futex_wake_all(std::exchange(futex_, nullptr));
  }
  if (const auto waker = std::exchange(waker_, nullptr)) {
    waker->wake(std::exchange(whom_, 0));
  }
}

}  // namespace ibwsd
