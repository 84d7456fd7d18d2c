#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "provider/support/lock_rank.hpp"

namespace ibwsd {

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Unlike std::mutex it costs one atomic instruction, not two, and spins before it sleeps: the data
// path holds its locks for less time than a futex call takes. docs/ordering.md has its orderings.
class CAPABILITY Mutex {
 public:
  // Hears of each hold of the lock, from within that hold.
  class Observer {
   public:
    virtual void on_locked() noexcept = 0;
    virtual void before_unlock() noexcept = 0;

   protected:
    ~Observer() = default;
  };

  constexpr explicit Mutex(LockRank rank) : check_(rank) {}

  [[gnu::always_inline]] void lock() ACQUIRE() {
    check_.before_waiting();
    if (!take()) [[unlikely]] {
      lock_contended();
    }
    check_.on_locked();
    if (observer_ != nullptr) [[unlikely]] {
      observer_->on_locked();
    }
  }
  // It never waits, so it may be called out of rank. It is not for a mutex that is observed.
  [[gnu::always_inline]] bool try_lock() TRY_ACQUIRE(true) {
    return take() && (check_.on_locked(), true);
  }
  [[gnu::always_inline]] void unlock() RELEASE() {
    if (observer_ != nullptr) [[unlikely]] {
      observer_->before_unlock();
    }
    check_.on_unlocked();
    word_.held.store(0, kUnlockIsFenced ? std::memory_order_seq_cst : std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (word_.wake_wanted.load() != 0) [[unlikely]] {
      wake_one();
    }
  }
  // For where the compiler cannot follow the caller's lock, as through a virtual call.
  void assert_held() const ASSERT_CAPABILITY() { IBWSD_ASSERT(check_.held_here()); }
  // Call with the lock held.
  void set_observer(Observer* observer) { observer_ = observer; }
  // For the child of fork, in which the other threads do not exist.
  void reset() {
    check_.on_unlocked();
    word_.held = word_.wake_wanted = 0;
    observer_ = nullptr;
  }

 private:
  // On AArch64 the fenced store is the same instruction as the other. On x86-64 it would be a
  // second atomic one, so a sleeper makes up for it there.
#if defined(__x86_64__)
  static constexpr bool kUnlockIsFenced = false;
#else
  static constexpr bool kUnlockIsFenced = true;
#endif

  [[gnu::always_inline]] bool take() {
    return word_.held.exchange(1, std::memory_order_acquire) == 0;
  }
  [[gnu::cold, gnu::noinline]] void lock_contended();
  [[gnu::cold, gnu::noinline]] void wake_one();

  // One futex, so that a thread sleeps only if the kernel still finds both halves set.
  struct alignas(uint32_t) Word {
    std::atomic<uint16_t> held = 0;
    // A wake-up clears it, since on crowded CPUs the woken thread may not run for thousands of
    // holds, and each of those would make a system call.
    std::atomic<uint16_t> wake_wanted = 0;
  };

  Word word_;
  Observer* observer_ = nullptr;
  [[no_unique_address]] RankCheck check_;
};

// As std::unique_lock and std::lock_guard, which the compiler stops inlining in a library of this
// size.
class SCOPED_CAPABILITY Lock {
 public:
  [[gnu::always_inline]] explicit Lock(Mutex& mutex) ACQUIRE(mutex) : mutex_(mutex) {
    mutex.lock();
  }
  Lock(Mutex& mutex, std::adopt_lock_t /*tag*/) REQUIRES(mutex) : mutex_(mutex) {}
  Lock(const Lock&) = delete;
  [[gnu::always_inline]] ~Lock() RELEASE() {
    if (held_) {
      mutex_.unlock();
    }
  }
  [[gnu::always_inline]] void lock() ACQUIRE() {
    mutex_.lock();
    held_ = true;
  }
  [[gnu::always_inline]] void unlock() RELEASE() {
    held_ = false;
    mutex_.unlock();
  }

 private:
  Mutex& mutex_;
  bool held_ = true;
};

class SCOPED_CAPABILITY Guard {
 public:
  [[gnu::always_inline]] explicit Guard(Mutex& mutex) ACQUIRE(mutex) : mutex_(mutex) {
    mutex.lock();
  }
  Guard(const Guard&) = delete;
  [[gnu::always_inline]] ~Guard() RELEASE() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

// Lets go of a lock for a scope, and takes it back however that ends.
class SCOPED_CAPABILITY Unlocked {
 public:
  [[gnu::always_inline]] explicit Unlocked(Mutex& mutex) RELEASE(mutex) : mutex_(mutex) {
    mutex.unlock();
  }
  Unlocked(const Unlocked&) = delete;
  [[gnu::always_inline]] ~Unlocked() RELEASE() { mutex_.lock(); }

 private:
  Mutex& mutex_;
};

}  // namespace ibwsd
