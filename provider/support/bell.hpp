#pragma once

#include <sys/eventfd.h>

#include "provider/support/cancellation.hpp"
#include "provider/support/private_fd.hpp"

// An eventfd that one thread rings to wake another.
namespace ibwsd {

inline PrivateFd make_bell() {
  return PrivateFd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

inline void ring_bell(int bell) {
  const NoCancellation no_cancellation;
  eventfd_write(bell, 1);
}

inline void silence_bell(int bell) {
  const NoCancellation no_cancellation;
  eventfd_t rings = 0;
  eventfd_read(bell, &rings);
}

}  // namespace ibwsd
