#pragma once

#include <ctime>
#include <optional>

namespace ibwsd {

// A timer that interrupts the thread which made it, by a signal that glibc's own handler ignores.
// It does nothing in a process that has never had a second thread, and so lacks that handler, or
// that can have no timer.
class LingerTimer {
 public:
  // While it lives, it is the thread's own. That spares each LingerLimit the making of one.
  LingerTimer();
  LingerTimer(const LingerTimer&) = delete;
  ~LingerTimer();

  static bool serves_this_thread();
  void set(const itimerspec& times) const;

 private:
  std::optional<timer_t> timer_;
};

// While this lives, one system call that closes sockets holds the thread up for about 200 µs at
// most.
//
// A peer can pass a socket whose last close lingers for ever, and to read or close a Unix socket
// may close the descriptors that are queued in it. Linux stops lingering when a signal is pending.
// Limits do not nest.
class LingerLimit {
 public:
  LingerLimit();
  LingerLimit(const LingerLimit&) = delete;
  ~LingerLimit();

 private:
  std::optional<LingerTimer> own_timer_;
};

}  // namespace ibwsd
