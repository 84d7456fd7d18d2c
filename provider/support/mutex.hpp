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

// Unlike std::mutex it costs one atomic instruction, not two, and spins before it sleeps: the data
// path holds its locks for less time than a futex call takes.
class Mutex {
 public:
  [[gnu::always_inline]] void lock() {
    if (!try_lock()) [[unlikely]] {
      lock_contended();
    }
  }
  [[gnu::always_inline]] bool try_lock() {
    return held_.exchange(1, std::memory_order_acquire) == 0;
  }
  [[gnu::always_inline]] void unlock() {
    held_.store(0, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_relaxed) != 0) [[unlikely]] {
      wake_one();
    }
  }
  // For the child of fork, in which the other threads do not exist.
  void reset() { held_ = sleepers_ = 0; }

 private:
  [[gnu::cold, gnu::noinline]] void lock_contended();
  [[gnu::cold, gnu::noinline]] void wake_one();

  std::atomic<uint32_t> held_ = 0;
  std::atomic<uint32_t> sleepers_ = 0;
};

// As std::unique_lock and std::lock_guard, which the compiler stops inlining in a library of this
// size.
class Lock {
 public:
  Lock() = default;
  [[gnu::always_inline]] explicit Lock(Mutex& mutex) : mutex_(&mutex) { lock(); }
  Lock(Mutex& mutex, std::adopt_lock_t /*tag*/) : mutex_(&mutex), held_(true) {}
  Lock(const Lock&) = delete;
  [[gnu::always_inline]] ~Lock() {
    if (held_) {
      unlock();
    }
  }

  [[gnu::always_inline]] void lock() {
    mutex_->lock();
    held_ = true;
  }
  [[gnu::always_inline]] void unlock() {
    held_ = false;
    mutex_->unlock();
  }
  // Leaves the mutex locked, for another Lock to adopt.
  void forget() { held_ = false; }
  bool owns_lock() const { return held_; }

 private:
  Mutex* mutex_ = nullptr;
  bool held_ = false;
};

class Guard {
 public:
  [[gnu::always_inline]] explicit Guard(Mutex& mutex) : mutex_(mutex) { mutex_.lock(); }
  Guard(const Guard&) = delete;
  [[gnu::always_inline]] ~Guard() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

}  // namespace ibwsd
