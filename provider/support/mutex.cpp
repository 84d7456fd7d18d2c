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
    if (word_.held.load(std::memory_order_relaxed) == 0 && take()) {
      return;
    }
  }
  // An unlock() with no fence may miss this flag while its own store is not yet visible. A store
  // takes far less time than the way into the kernel, but the architecture does not promise that.
  constexpr timespec kLongestSleep{0, 10'000'000};
  constexpr uint32_t kBothSet = 0x0001'0001;
  // A woken thread sets it again, and so passes the wake-up on to the next sleeper.
  for (word_.wake_wanted = 1; word_.held.exchange(1) != 0; word_.wake_wanted = 1) {
    syscall(SYS_futex, &word_, FUTEX_WAIT_PRIVATE, kBothSet,
            kUnlockIsFenced ? nullptr : &kLongestSleep, nullptr, 0);
  }
}

void Mutex::wake_one() {
  if (word_.wake_wanted.exchange(0) != 0) {
    syscall(SYS_futex, &word_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
  }
}

}  // namespace ibwsd
