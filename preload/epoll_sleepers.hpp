#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "provider/runtime/waiter.hpp"

namespace ibwsd {

// The high half of the data of the library's own entries in a kernel's set. It is no pointer.
inline constexpr uint64_t kTagMark = uint64_t{0xa5c31b5d} << 32;
inline constexpr uint32_t kEventFdTag = 0;
inline constexpr uint32_t kWakeTag = UINT32_MAX;

// Wakes the threads that wait for one epoll set. It is under that set's lock.
//
// A thread waits through its Waiter, or sleeps in the kernel's set. Two descriptors of the
// library's are in that set for its sake: an eventfd, and from the first link over shared memory a
// WakeSocket. A sleep is *linked* if peers can end it through the second.
class EpollSleepers {
 public:
  explicit EpollSleepers(const std::atomic<int>& set) : set_(set) {}

  void add(Waiter& waiter) { waiters_.push_back(&waiter); }
  void remove(Waiter& waiter) { std::erase(waiters_, &waiter); }
  void count_sleep(bool linked, int change) {
    int& count = linked ? linked_ : unlinked_;
    count = std::max(count + change, 0);
  }
  bool any_linked() const { return linked_ > 0; }
  bool any_follows_links() const { return !waiters_.empty() || any_linked(); }
  bool may_sleep_linked() const { return wake_socket_ && !Progress::needs_lead(); }
  bool any_would_miss_links() const {
    return unlinked_ > 0 || (any_linked() && !may_sleep_linked());
  }

  void wake_one();
  void wake_all_waiters();
  // These make the kernel's set readable, and undo that.
  void signal();
  void clear_signal();
  // The eventfd, which is opened on first need.
  std::optional<int> event_fd();

  // `shared`: another process has the set too. It stays kWakeService if no socket can be had.
  WakeMask open_wake_socket(bool shared);
  bool has_wake_socket() const { return static_cast<bool>(wake_socket_); }
  // Call when the kernel has reported it. False if it was another process's that was readable.
  bool drain_wake_socket();
  void close_wake_socket();
  void close();
  void after_fork(bool in_child);

 private:
  int control(int operation, int fd, uint32_t events = 0, uint32_t tag = 0) const;

  const std::atomic<int>& set_;
  std::vector<Waiter*> waiters_;
  int linked_ = 0;
  int unlinked_ = 0;
  PrivateFd event_fd_;
  bool signalled_ = false;
  WakeSocket wake_socket_;
};

}  // namespace ibwsd
