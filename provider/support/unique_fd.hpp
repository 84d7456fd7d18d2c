#pragma once

#include <unistd.h>

#include <cerrno>
#include <utility>

namespace ibwsd {

// Owns a descriptor, and closes it with `Close`. That leaves errno as it was, so a function can
// still report the failure that made it return.
template <auto& Close>
class BasicUniqueFd {
 public:
  BasicUniqueFd() = default;
  explicit BasicUniqueFd(int fd) : fd_(fd) {}
  BasicUniqueFd(BasicUniqueFd&& other) noexcept : fd_(other.release()) {}
  BasicUniqueFd& operator=(BasicUniqueFd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~BasicUniqueFd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }

  void reset(int fd = -1) {
    const int old = std::exchange(fd_, fd);
    if (old < 0) {
      return;
    }
    const int saved_errno = errno;
    Close(old);
    errno = saved_errno;
  }

 private:
  int fd_ = -1;
};

// For the tools, the examples and the tests. The library's own descriptors are PrivateFd.
using UniqueFd = BasicUniqueFd<::close>;

}  // namespace ibwsd
