// Preloaded above rsocket's own preload, which in rdma-core 44 runs neither sockperf nor iperf3.

#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/select.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <span>
#include <utility>

#pragma GCC visibility push(default)

// sockperf names a destination on a connected socket. TCP ignores it; rsocket gives EISCONN.
ssize_t sendto(int fd, const void* data, size_t size, int flags, const sockaddr*, socklen_t) {
  static auto* const real = reinterpret_cast<decltype(&sendto)>(dlsym(RTLD_NEXT, "sendto"));
  return real(fd, data, size, flags, nullptr, 0);
}

// iperf3 reports an error without TCP_INFO, which rsocket lacks.
int getsockopt(int fd, int level, int option, void* value, socklen_t* size) noexcept {
  static auto* const real = reinterpret_cast<decltype(&getsockopt)>(dlsym(RTLD_NEXT, "getsockopt"));
  if (level != IPPROTO_TCP || option != TCP_INFO) return real(fd, level, option, value, size);
  std::memset(value, 0, *size);
  return 0;
}

// iperf3 hangs in rsocket's select(), which can mark the wrong descriptor, so this one is built on
// rsocket's poll(). It spins, because a poll() that sleeps can miss a connection for 5 s.
int select(int count, fd_set* readable, fd_set* writable, fd_set* exceptional, timeval* timeout) {
  using namespace std::chrono;
  const auto deadline = timeout == nullptr ? steady_clock::time_point::max()
                                           : steady_clock::now() + seconds(timeout->tv_sec) +
                                                 microseconds(timeout->tv_usec);
  const std::array<std::pair<fd_set*, int>, 3> sets{
      {{readable, POLLIN}, {writable, POLLOUT}, {exceptional, POLLPRI}}};
  std::array<pollfd, FD_SETSIZE> storage;
  size_t used = 0;
  for (int fd = 0; fd < std::min(count, FD_SETSIZE); ++fd) {
    int events = 0;
    for (const auto& [set, event] : sets) {
      if (set == nullptr || !FD_ISSET(fd, set)) continue;
      events |= event;
      FD_CLR(fd, set);
    }
    if (events != 0) storage[used++] = {fd, static_cast<short>(events), 0};
  }

  const auto entries = std::span(storage).first(used);
  int result = 0;
  do {
    result = poll(entries.data(), entries.size(), 0);
  } while (result == 0 && steady_clock::now() < deadline);
  if (result <= 0) return result;

  int ready = 0;
  for (const pollfd& entry : entries) {
    for (const auto& [set, event] : sets) {
      if ((entry.events & event) == 0 || (entry.revents & (event | POLLHUP | POLLERR)) == 0)
        continue;
      FD_SET(entry.fd, set);
      ++ready;
    }
  }
  return ready;
}

#pragma GCC visibility pop
