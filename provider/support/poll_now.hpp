#pragma once

#include <poll.h>

#include <span>

namespace ibwsd {

// Sets every `revents` without waiting, and returns how many are not 0. Unlike poll, it takes more
// entries than RLIMIT_NOFILE allows. An entry that the kernel will not answer for is not ready.
int poll_now(std::span<pollfd> entries);

// A read would not block.
inline bool has_input(int fd) {
  pollfd entry{fd, POLLIN, 0};
  return poll_now(std::span(&entry, 1)) > 0;
}

}  // namespace ibwsd
