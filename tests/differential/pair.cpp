#include "tests/differential/pair.hpp"

#include <dlfcn.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <random>

#include "tests/differential/report.hpp"

namespace differential {
namespace {

constexpr size_t kPeriod = 65521;  // A prime, so that no ring's size is a multiple.

std::vector<std::byte> pattern_table(size_t largest_call) {
  std::vector<std::byte> bytes(kPeriod + largest_call);
  std::minstd_rand generator;
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = i < kPeriod ? static_cast<std::byte>(generator() >> 8) : bytes[i - kPeriod];
  }
  return bytes;
}

template <typename Function>
Function* in_libc(Function* /*hooked*/, const char* name) {
  // The symbols of the process's own libc lead to the hooks, so this is a second copy.
  static void* const libc = dlmopen(LM_ID_NEWLM, "libc.so.6", RTLD_NOW);
  void* const found = libc != nullptr ? dlsym(libc, name) : nullptr;
  if (found == nullptr) {
    fail("libc has no ", name);
  }
  return reinterpret_cast<Function*>(found);
}

Pair connect_pair(const char* name, auto make_socket, auto accept_socket, auto make_epoll) {
  // The listener stays open, as a server's does.
  const int listener = must(make_socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  sockaddr_in where{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&where);
  socklen_t size = sizeof where;
  must(bind(listener, address, size), "bind");
  must(listen(listener, 1), "listen");
  must(getsockname(listener, address, &size), "getsockname");

  Pair pair{name};
  pair[0].descriptors = {must(make_socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")};
  must(connect(pair[0].fd(), address, size), "connect");
  pair[1].descriptors = {must(accept_socket(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept")};
  for (End& end : pair.ends) {
    // Without Nagle's delay, a call's effect has reached the kernel's other end when it returns.
    const int on = 1;
    must(setsockopt(end.fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
    end.epoll = must(make_epoll(EPOLL_CLOEXEC), "epoll_create1");
  }
  return pair;
}

}  // namespace

std::span<const std::byte> pattern(uint64_t offset, size_t size) {
  // A new program moves few bytes, and the long table would take most of its time.
  if (size <= kPeriod) {
    static const std::vector<std::byte> short_table = pattern_table(kPeriod);
    return std::span(short_table).subspan(offset % kPeriod, size);
  }
  static const std::vector<std::byte> table = pattern_table(kLargestCall);
  return std::span(table).subspan(offset % kPeriod, size);
}

Pair Pair::on_kernel() {
  return connect_pair("kernel", in_libc(socket, "socket"), in_libc(accept4, "accept4"),
                      in_libc(epoll_create1, "epoll_create1"));
}

Pair Pair::on_ibwsd() {
  return connect_pair("ibwsd", socket, accept4, epoll_create1);
}

uint64_t bytes_through_kernel(int fd) {
  static const auto get_option = in_libc(getsockopt, "getsockopt");
  tcp_info info{};
  socklen_t size = sizeof info;
  must(get_option(fd, IPPROTO_TCP, TCP_INFO, &info, &size), "TCP_INFO");
  return info.tcpi_bytes_received;
}

}  // namespace differential
