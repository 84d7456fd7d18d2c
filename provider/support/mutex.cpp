#include "provider/support/mutex.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace ibwsd {

void Mutex::lock_contended() {
  constexpr int kSpins = 200;
  for (int spin = 0; spin < kSpins; ++spin) {
    cpu_relax();
    if (held_.load(std::memory_order_relaxed) == 0 && take()) {
      return;
    }
  }
  // unlock() has no fence, so it may miss this count while its own store is not yet visible. A
  // store takes far less time than the way into the kernel, but no architecture promises that.
  constexpr timespec kLongestSleep{0, 10'000'000};
  ++sleepers_;
  while (!take()) {
    syscall(SYS_futex, &held_, FUTEX_WAIT_PRIVATE, 1, &kLongestSleep, nullptr, 0);
  }
  --sleepers_;
}

void Mutex::wake_one() {
  syscall(SYS_futex, &held_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

}  // namespace ibwsd
