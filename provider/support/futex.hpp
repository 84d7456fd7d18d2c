#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>

#include "provider/support/clock.hpp"

// Sleeping on a word of memory that several processes map.
namespace ibwsd {

// Returns at once unless the word has the `expected` value. False if a signal ended the sleep.
inline bool futex_wait(std::atomic<uint32_t>& word, uint32_t expected, Duration longest) {
  const timespec timeout = to_timespec(longest);
  return syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout, nullptr, 0) == 0 ||
         errno != EINTR;
}

inline void futex_wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace ibwsd
