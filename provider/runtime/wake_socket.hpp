#pragma once

#include <cstdint>
#include <utility>

namespace ibwsd {

// Whom a shared-memory peer is to wake for a link's data: a bit for each WakeSocket, and these two.
using WakeMask = uint64_t;
// The service thread, which passes it on. That takes two wake-ups, but needs nothing.
inline constexpr WakeMask kWakeService = WakeMask{1} << 63;
// The sleepers on the link's futex. They announce themselves there, so no link has this bit.
inline constexpr WakeMask kWakeFutex = WakeMask{1} << 62;
inline constexpr int kWakeSockets = 62;

// A socket by which peers wake the one thread, or the one epoll set, that waits for their link
// together with other things. An eventfd would be a little faster, but a peer that shares one can
// make the others block on it.
//
// The process keeps these sockets for good and reuses them, since its peers know them by number.
class WakeSocket {
 public:
  WakeSocket() = default;
  // Empty if all are in use, or descriptors are scarce.
  static WakeSocket acquire();
  WakeSocket(WakeSocket&& other) noexcept : index_(std::exchange(other.index_, kNone)) {}
  WakeSocket& operator=(WakeSocket other) noexcept {
    std::swap(index_, other.index_);
    return *this;
  }
  ~WakeSocket();

  explicit operator bool() const { return index_ != kNone; }
  WakeMask mask() const { return index_ != kNone ? WakeMask{1} << index_ : kWakeService; }
  // To poll for input. It is -1 once a peer has shut the socket down.
  int fd() const;
  // Call when it may be readable. False if it was not.
  bool drain() const;

  static int end_for_peers(int index);
  // Those that a peer has shut down. A peer that fails to write to one wakes the service thread.
  static WakeMask broken();
  // Before exec, for those into which a peer could pass a descriptor: all, before Linux 6.16.
  static void shut_down_exposed();
  // The child of fork has none of the sockets. It calls the second on each that was in use.
  static void forget_after_fork();
  void forget() { index_ = kNone; }

 private:
  static constexpr int kNone = -1;

  int index_ = kNone;
};

}  // namespace ibwsd
