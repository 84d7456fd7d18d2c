#include "provider/support/mutex.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace ibwsd {

void Mutex::lock_contended() {
  constexpr int kSpins = 200;
  for (int spin = 0; spin < kSpins; ++spin) {
    cpu_relax();
    if (state_.load(std::memory_order_relaxed) == kFree && try_lock()) {
      return;
    }
  }
  while (state_.exchange(kAwaited, std::memory_order_acquire) != kFree) {
    syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, kAwaited, nullptr, nullptr, 0);
  }
}

void Mutex::wake_one() {
  syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

}  // namespace ibwsd
