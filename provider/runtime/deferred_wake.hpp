#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>

#include "provider/runtime/peer_waker.hpp"
#include "provider/support/futex.hpp"
#include "provider/support/thread_state.hpp"

namespace ibwsd {

// Holds wake-ups back until its thread has let go of its locks. The woken thread often takes the
// CPU at once, and whoever then needs one of those locks would have to sleep as well.
class DeferredWake {
 public:
  // Any other step that may wake a thread.
  class Task {
   public:
    virtual void run() = 0;

   protected:
    ~Task() = default;
  };

  explicit DeferredWake(bool defers = true) { this_thread.deferred_wake = defers ? this : nullptr; }
  DeferredWake(const DeferredWake&) = delete;
  [[gnu::always_inline]] ~DeferredWake() { finish(); }
  // Later wake-ups are not held back.
  [[gnu::always_inline]] void finish() {
    this_thread.deferred_wake = nullptr;
    if (held_) [[unlikely]] {
      wake_now();
    }
  }

  // These wake at once unless the thread has one of these objects, with room.
  static void wake(std::atomic<uint32_t>* futex, FutexScope scope = FutexScope::kShared);
  static void wake(const std::shared_ptr<PeerWaker>& waker, WakeMask whom);
  static void signal(const std::shared_ptr<const PrivateFd>& event_fd);
  // False, with nothing done, unless the thread has one with room.
  template <typename Derived>
  static bool defer(const std::shared_ptr<Derived>& task) {
    Held* held = of_this_thread();
    if (held != nullptr && !held->task) {
      held->task = task;
    }
    return held != nullptr && held->task == task;
  }

 private:
  struct Held {
    std::shared_ptr<Task> task;
    std::array<std::pair<std::atomic<uint32_t>*, FutexScope>, 8> futexes;
    size_t futex_count = 0;
    std::shared_ptr<PeerWaker> waker;
    WakeMask whom = 0;
    std::array<std::shared_ptr<const PrivateFd>, 8> event_fds;
    size_t event_fd_count = 0;
  };

  static Held* of_this_thread();
  void wake_now();

  std::optional<Held> held_;
};

}  // namespace ibwsd
