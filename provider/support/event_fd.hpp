#pragma once

#include <sys/eventfd.h>

#include "provider/support/cancellation.hpp"
#include "provider/support/private_fd.hpp"

// An eventfd that one thread rings to wake another.
namespace ibwsd {

inline PrivateFd make_event_fd() {
  return PrivateFd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

inline void signal_event_fd(int event_fd) {
  const NoCancellation no_cancellation;
  eventfd_write(event_fd, 1);
}

inline void clear_event_fd(int event_fd) {
  const NoCancellation no_cancellation;
  eventfd_t rings = 0;
  eventfd_read(event_fd, &rings);
}

}  // namespace ibwsd
