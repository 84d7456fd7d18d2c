#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace ibwsd {

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Unlike std::mutex it inlines to one instruction, and spins before it sleeps: the data path holds
// its locks for less time than a futex call takes.
class Mutex {
 public:
  void lock() {
    if (!try_lock()) [[unlikely]] {
      lock_contended();
    }
  }
  bool try_lock() {
    uint32_t expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
  }
  void unlock() {
    if (state_.exchange(kFree, std::memory_order_release) == kAwaited) [[unlikely]] {
      wake_one();
    }
  }
  // For the child of fork, in which the thread that held the lock does not exist.
  void reset() { state_.store(kFree); }

 private:
  static constexpr uint32_t kFree = 0;
  static constexpr uint32_t kHeld = 1;
  static constexpr uint32_t kAwaited = 2;

  void lock_contended();
  void wake_one();

  std::atomic<uint32_t> state_{kFree};
};

using Lock = std::unique_lock<Mutex>;
using Guard = std::lock_guard<Mutex>;

}  // namespace ibwsd
