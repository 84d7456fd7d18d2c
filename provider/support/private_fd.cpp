#include "provider/support/private_fd.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "provider/support/exposed_socket.hpp"
#include "provider/support/linger_limit.hpp"
#include "provider/support/mutex.hpp"

namespace ibwsd {
namespace {

constinit std::array<std::atomic<uint64_t>, kMaxDescriptors / 64> private_bits{};
constinit std::array<std::atomic<uint64_t>, kMaxDescriptors / 64> bequeathed_bits{};

uint64_t bit_of(int fd) {
  return uint64_t{1} << (fd % 64);
}

// Every fork copies the kernel's descriptor table, so it must not be made very long.
constexpr rlim_t kHighestFloor = 4096;

// A descriptor above the soft limit takes nothing from the program. The limit is raised for a
// moment.
int duplicate_above_limit(int fd, const rlimit& limit) {
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  rlimit replaced{};
  if (prlimit(0, RLIMIT_NOFILE, &raised, &replaced) != 0) {
    return -1;
  }
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, static_cast<int>(limit.rlim_cur));
  rlimit meanwhile{};
  prlimit(0, RLIMIT_NOFILE, &replaced, &meanwhile);
  if (meanwhile.rlim_cur != raised.rlim_cur) {
    setrlimit(RLIMIT_NOFILE, &meanwhile);  // Another thread of the program's has just set it.
  }
  return copy;
}

constinit Mutex limit_mutex{LockRank::kDescriptorLimit};

// In a child, whoever held the lock is gone. Its first call comes before it has a second thread.
void reset_limit_mutex_in_child() {
  static constinit std::atomic<pid_t> used_by = 0;
  const pid_t self = getpid();
  if (const pid_t former = used_by.exchange(self); former != self && former != 0) {
    limit_mutex.reset();
  }
}

int duplicate_high(int fd) {
  reset_limit_mutex_in_child();
  const Guard guard(limit_mutex);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const bool room_above = limit.rlim_cur < limit.rlim_max && limit.rlim_cur <= kHighestFloor;
  int copy = room_above ? duplicate_above_limit(fd, limit) : -1;
  // A program that picks a number for dup2 picks a small one, a round one or its last.
  const rlim_t range = std::min(limit.rlim_cur, kHighestFloor);
  for (rlim_t floor = range - range / 5; copy < 0 && floor > STDERR_FILENO; floor /= 2) {
    copy = fcntl(fd, F_DUPFD_CLOEXEC, static_cast<int>(floor));
  }
  return copy;
}

int mark_private(int fd) {
  if (fd >= 0 && fd < kMaxDescriptors) {
    // librdmacm closes its own descriptors unannounced, so the number may have been in use.
    bequeathed_bits[fd / 64] &= ~bit_of(fd);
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
    return mark_private(fd);
  }
  close(fd);
  return mark_private(copy);
}

void forget_private(int fd) {
  if (is_private(fd)) {
    bequeathed_bits[fd / 64] &= ~bit_of(fd);
    private_bits[fd / 64] &= ~bit_of(fd);
  }
}

void bequeath(int fd) {
  if (is_private(fd)) {
    bequeathed_bits[fd / 64] |= bit_of(fd);
  }
}

// The parent may have closed an exposed one since the fork.
void close_private_after_fork() {
  reset_limit_mutex_in_child();
  const LingerLimit limit;
  for (int fd = next_private(0); fd >= 0; fd = next_private(fd + 1)) {
    if ((bequeathed_bits[fd / 64] & bit_of(fd)) == 0) {
      forget_private(fd);
      close(fd);
    }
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

// The kernel gives out the lowest numbers first, so the search begins at the limit.
bool descriptors_are_scarce() {
  constexpr int kWanted = 16;
  constexpr int kLongestSearch = 4096;
  std::array<pollfd, 2 * kWanted> run{};
  const int limit = getdtablesize();
  int found = 0;
  for (int end = limit; end > std::max(limit - kLongestSearch, 0) && found < kWanted;) {
    const int count = std::min<int>(run.size(), end);
    for (int i = 0; i < count; ++i) {
      run[i] = {--end, 0, 0};
    }
    poll(run.data(), count, 0);
    found += static_cast<int>(std::count_if(
        run.begin(), run.begin() + count, [](const pollfd& it) { return it.revents == POLLNVAL; }));
  }
  return found < kWanted;
}

PrivateFd PrivateFd::duplicate(int fd) {
  return PrivateFd(mark_private(duplicate_high(fd)));
}

PrivateFd PrivateFd::exposed(int fd) {
  PrivateFd made(fd);
  made.exposed_in_ = made ? getpid() : 0;
  return made;
}

PrivateFd::~PrivateFd() {
  forget_private(fd_);
  if (is_exposed()) {
    // A child that is starting a program may have a copy, and so make the last close. A child's own
    // close must leave its parent's socket working.
    if (exposed_in_ == getpid()) {
      stop_receiving(fd_);
    }
    const LingerLimit limit;
    close(fd_);
  } else if (fd_ >= 0) {
    close(fd_);
  }
}

}  // namespace ibwsd
