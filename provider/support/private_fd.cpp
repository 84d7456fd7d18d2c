#include "provider/support/private_fd.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace ibwsd {
namespace {

constinit std::array<std::atomic<uint64_t>, kMaxDescriptors / 64> private_bits{};

uint64_t bit_of(int fd) {
  return uint64_t{1} << (fd % 64);
}

// High, yet not so high that the kernel's descriptor table, which every fork copies, gets large.
int preferred_floor() {
  constexpr rlim_t kHighest = 4096;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min(limit.rlim_cur - limit.rlim_cur / 4, kHighest));
}

int duplicate_high(int fd) {
  for (int floor = preferred_floor(); floor > STDERR_FILENO; floor /= 2) {
    if (const int copy = fcntl(fd, F_DUPFD_CLOEXEC, floor); copy >= 0) {
      return copy;
    }
  }
  return -1;
}

int record(int fd) {
  if (fd >= 0 && fd < kMaxDescriptors) {
    private_bits[fd / 64] |= bit_of(fd);
  }
  return fd;
}

}  // namespace

int make_private(int fd) {
  if (fd < 0 || is_private(fd)) {
    return fd;
  }
  const int copy = duplicate_high(fd);
  if (copy < 0) {
    return record(fd);
  }
  close(fd);
  return record(copy);
}

void forget_private(int fd) {
  if (is_private(fd)) {
    private_bits[fd / 64] &= ~bit_of(fd);
  }
}

bool is_private(int fd) {
  return fd >= 0 && fd < kMaxDescriptors &&
         (private_bits[fd / 64].load(std::memory_order_relaxed) & bit_of(fd)) != 0;
}

int next_private(int from) {
  for (int fd = std::max(from, 0); fd < kMaxDescriptors; fd = (fd / 64 + 1) * 64) {
    if (const uint64_t rest = private_bits[fd / 64] >> (fd % 64); rest != 0) {
      return fd + std::countr_zero(rest);
    }
  }
  return -1;
}

PrivateFd PrivateFd::duplicate(int fd) {
  return PrivateFd(record(duplicate_high(fd)));
}

PrivateFd::~PrivateFd() {
  if (fd_ >= 0) {
    forget_private(fd_);
    close(fd_);
  }
}

}  // namespace ibwsd
