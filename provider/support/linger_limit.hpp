#pragma once

#include <ctime>
#include <optional>

namespace ibwsd {

// While this lives, no close holds the thread up for more than about a millisecond.
//
// A peer can pass a socket whose last close lingers for ever, and to read or close a Unix socket
// may close the descriptors that are queued in it. Linux stops lingering when a signal is pending,
// so a timer sends one that glibc's own handler ignores. There is no limit in a process that has
// never had a second thread, and so lacks that handler, or that can have no timer.
class LingerLimit {
 public:
  LingerLimit();
  LingerLimit(const LingerLimit&) = delete;
  ~LingerLimit();

 private:
  std::optional<timer_t> timer_;
};

}  // namespace ibwsd
