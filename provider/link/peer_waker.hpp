#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "provider/link/wake_socket.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/thread_state.hpp"

namespace ibwsd {

// The sockets by which the threads of one peer process are woken. For any thread.
class PeerWaker {
 public:
  // `service` leads to the peer's service thread.
  explicit PeerWaker(PrivateFd service) : service_(std::move(service)) {}
  PeerWaker(const PeerWaker&) = delete;
  ~PeerWaker();

  int service() const { return service_.get(); }
  // Keeps one of the peer's WakeSockets, if descriptors allow.
  void adopt(int index, PrivateFd socket);
  WakeMask known() const { return known_.load(std::memory_order_acquire); }
  // `whom` has known() sockets, and perhaps kWakeService.
  void wake(WakeMask whom) const;

  static void forget_after_fork() { adopted_ = 0; }

 private:
  static inline constinit std::atomic<int> adopted_ = 0;  // By the whole process.

  PrivateFd service_;
  std::array<PrivateFd, kWakeSockets> sockets_;
  std::atomic<WakeMask> known_ = 0;
};

// Holds back the wake-ups of a send until its thread has let go of its locks. The woken thread
// often takes the CPU at once, and whoever then needs one of those locks would have to sleep as
// well.
class DeferredWake {
 public:
  explicit DeferredWake(bool defers = true) { this_thread.deferred_wake = defers ? this : nullptr; }
  DeferredWake(const DeferredWake&) = delete;
  ~DeferredWake() { finish(); }
  // Later wake-ups are not held back.
  void finish() {
    this_thread.deferred_wake = nullptr;
    if (futex_ != nullptr || waker_) [[unlikely]] {
      wake_now();
    }
  }

  // These wake at once unless the thread has one of these objects, with room.
  static void wake(std::atomic<uint32_t>* futex);
  static void wake(const std::shared_ptr<PeerWaker>& waker, WakeMask whom);

 private:
  void wake_now();

  std::atomic<uint32_t>* futex_ = nullptr;
  std::shared_ptr<PeerWaker> waker_;
  WakeMask whom_ = 0;
};

}  // namespace ibwsd
