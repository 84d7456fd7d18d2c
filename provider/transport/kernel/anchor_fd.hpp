#pragma once

#include <sys/socket.h>

#include <optional>
#include <span>

#include "provider/stream/io_cursor.hpp"
#include "provider/support/lease.hpp"

namespace ibwsd {

// An anchor's descriptor, with the system calls that another holder of the socket would notice.
// Under a lease that has been lost they do nothing, and those that have a result give -EAGAIN.
class AnchorFd {
 public:
  explicit AnchorFd(int fd) : fd_(fd) {}

  int get() const { return fd_; }
  void set(int fd) { fd_ = fd; }
  void set_lease(const std::optional<Lease>& lease) { lease_ = lease; }

  IoResult send(std::span<iovec> parts, int flags) const;
  IoResult receive(std::span<iovec> parts, int flags) const;
  IoResult receive(msghdr& message, int flags) const;
  void set_option(int level, int name, int value) const;
  void set_linger(const linger& value) const;
  // SO_ERROR.
  int take_error() const;
  void shut_down(int how) const;
  void disconnect() const;

 private:
  template <typename Function, typename... Arguments>
  IoResult call(long number, Function in_libc, Arguments... arguments) const;

  int fd_;
  std::optional<Lease> lease_;
};

}  // namespace ibwsd
