#pragma once

#include <poll.h>

#include <span>

namespace ibwsd {

// Sets every `revents` without waiting, and returns how many are not 0. Unlike poll, it takes more
// entries than RLIMIT_NOFILE allows. An entry that the kernel will not answer for is not ready.
int poll_now(std::span<pollfd> entries);

}  // namespace ibwsd
