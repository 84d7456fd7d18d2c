#pragma once

#include <pthread.h>

#include <atomic>
#include <new>

#include "provider/support/mutex.hpp"

namespace ibwsd {

// As pthread_once, for a task that may run out of memory, and is then tried again by the next call.
// The exception must not pass through libc, which would load an unwinder for it or else abort.
template <void (*kTask)()>
void run_once() {
  static constinit pthread_once_t first_try = PTHREAD_ONCE_INIT;
  static constinit Mutex later_tries{LockRank::kUnranked};
  static constinit std::atomic<bool> done = false;
  pthread_once(&first_try, [] {
    try {
      kTask();
    } catch (const std::bad_alloc&) {
      return;
    }
    done = true;
  });
  if (!done) [[unlikely]] {
    const Guard guard(later_tries);
    if (!done) {
      kTask();
      done = true;
    }
  }
}

}  // namespace ibwsd
