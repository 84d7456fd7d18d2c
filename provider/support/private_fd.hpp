#pragma once

#include <sys/types.h>

#include <utility>

namespace ibwsd {

// Descriptors are tracked below this number, which is Linux's default ceiling.
inline constexpr int kMaxDescriptors = 1 << 20;

// Moves a descriptor that the library or rdma-core just opened away from the numbers the program
// uses, and records it as private. Returns its new number. Passes a negative number through.
int make_private(int fd);
// For a private descriptor that is about to be closed.
void forget_private(int fd);
bool is_private(int fd);
// The child of fork closes the private descriptors, but for those that are marked so.
void bequeath(int fd);
void close_private_after_fork();
// The lowest private descriptor at or above `from`, or -1.
int next_private(int from);

// So few numbers are free that the library should open nothing that it can do without. Even a
// descriptor that it then moves takes one for a moment.
bool descriptors_are_scarce();

// A descriptor of the library's own.
class PrivateFd {
 public:
  PrivateFd() = default;
  explicit PrivateFd(int fd) : fd_(make_private(fd)) {}
  static PrivateFd duplicate(int fd);
  // For one that a peer has passed, or can pass others into. It stops receiving as it is closed.
  static PrivateFd exposed(int fd);
  // Another process has taken an exposed one over, so this one's close must leave it working.
  void on_handed_over() { exposed_in_ = 0; }

  PrivateFd(PrivateFd&& other) noexcept : fd_(other.release()), exposed_in_(other.exposed_in_) {}
  PrivateFd& operator=(PrivateFd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(exposed_in_, other.exposed_in_);
    return *this;
  }
  ~PrivateFd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  bool is_exposed() const { return fd_ >= 0 && exposed_in_ != 0; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
  pid_t exposed_in_ = 0;  // The process that has made it so.
};

}  // namespace ibwsd
