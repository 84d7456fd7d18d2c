// Preloaded in front of librspreload.so, this lets sockperf and iperf3 run on the rsocket of
// rdma-core 44. What it works around is in rsocket, and does not depend on the fabric.

#include <poll.h>
#include <sys/select.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>

#include "tools/sim/common/libc.hpp"

namespace ibwsd::sim {
namespace {

using Clock = std::chrono::steady_clock;

constinit libc::Next<ssize_t(int, const void*, size_t, int, const sockaddr*, socklen_t)>
    next_sendto{"sendto"};
constinit libc::Next<int(pollfd*, nfds_t, int)> next_poll{"poll"};

// `fds` has room for one more. A time-out in rsocket's poll leaves it spinning for ever after, so
// a timer ends the wait instead. It ticks because that poll sleeps through a new connection.
int wait_until(pollfd* fds, nfds_t count, Clock::time_point deadline) {
  constexpr std::chrono::nanoseconds kTick = std::chrono::milliseconds(20);
  int ready = next_poll(fds, count, 0);
  if (ready != 0) return ready;
  // One per thread, never closed: a descriptor for each wait would slow rsocket down.
  static thread_local const int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
  if (timer < 0) return -1;
  for (Clock::time_point now; ready == 0 && (now = Clock::now()) < deadline;) {
    const itimerspec tick{.it_value = {0, std::min(kTick, deadline - now).count()}};
    timerfd_settime(timer, 0, &tick, nullptr);
    fds[count] = {timer, POLLIN, 0};
    ready = next_poll(fds, count + 1, -1);
    if (ready > 0 && fds[count].revents != 0) --ready;
  }
  return ready;
}

short wanted(const fd_set* set, int fd, short event) {
  return set != nullptr && FD_ISSET(fd, set) ? event : short{0};
}

int keep_if(bool ready, fd_set* set, int fd) {
  if (set == nullptr || !FD_ISSET(fd, set)) return 0;
  if (!ready) FD_CLR(fd, set);
  return ready ? 1 : 0;
}

}  // namespace

#pragma GCC visibility push(default)

// TCP ignores the address, which sockperf always gives. rsocket refuses it.
extern "C" ssize_t sendto(int fd, const void* data, size_t size, int flags, const sockaddr* address,
                          socklen_t address_size) {
  const ssize_t sent = next_sendto(fd, data, size, flags, address, address_size);
  return sent < 0 && errno == EISCONN ? next_sendto(fd, data, size, flags, nullptr, 0) : sent;
}

// rsocket's own select reports an accepted socket under the wrong number.
extern "C" int select(int limit, fd_set* readable, fd_set* writable, fd_set* urgent,
                      timeval* timeout) {
  std::array<pollfd, FD_SETSIZE + 1> fds;
  nfds_t count = 0;
  for (int fd = 0; fd < std::min(limit, FD_SETSIZE); ++fd) {
    const auto events = static_cast<short>(
        wanted(readable, fd, POLLIN) | wanted(writable, fd, POLLOUT) | wanted(urgent, fd, POLLPRI));
    if (events != 0) fds[count++] = {fd, events, 0};
  }
  const Clock::time_point deadline = timeout == nullptr
                                         ? Clock::time_point::max()
                                         : Clock::now() + std::chrono::seconds(timeout->tv_sec) +
                                               std::chrono::microseconds(timeout->tv_usec);
  if (wait_until(fds.data(), count, deadline) < 0) return -1;

  int ready = 0;
  for (nfds_t i = 0; i < count; ++i) {
    const auto [fd, events, happened] = fds[i];
    ready += keep_if((happened & (POLLIN | POLLHUP | POLLERR)) != 0, readable, fd) +
             keep_if((happened & (POLLOUT | POLLERR)) != 0, writable, fd) +
             keep_if((happened & POLLPRI) != 0, urgent, fd);
  }
  return ready;
}

#pragma GCC visibility pop

}  // namespace ibwsd::sim
