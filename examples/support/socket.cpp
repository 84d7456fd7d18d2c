#include "examples/support/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>

namespace example {

std::string Address::text() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getnameinfo(get(), length, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return "an unknown address";
  }
  const std::string name = host.data();
  return (storage.ss_family == AF_INET6 ? "[" + name + "]" : name) + ":" + port.data();
}

Result<Address> resolve(const std::string& host, int port) {
  if (port < 0 || port > UINT16_MAX) {
    return make_error(EINVAL, "port " + std::to_string(port) + " is not in 0..65535");
  }
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return make_error(EINVAL, "cannot resolve '" + host + "': " + gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list(found, freeaddrinfo);
  Address address{.length = list->ai_addrlen};
  std::memcpy(&address.storage, list->ai_addr, list->ai_addrlen);
  return address;
}

Result<Socket> Socket::open_for(const Address& address) {
  const int fd = socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return os_error("socket");
  return Socket(fd);
}

Result<Socket> Socket::connect(const Address& peer) {
  const std::string action = "cannot connect to " + peer.text();
  Socket socket = IBWSD_TRY(open_for(peer));
  if (::connect(socket.fd(), peer.get(), peer.length) != 0) return os_error(action);
  return socket;
}

Result<Socket> Socket::listen(const Address& local) {
  const std::string action = "cannot listen on " + local.text();
  Socket socket = IBWSD_TRY(open_for(local));
  IBWSD_TRY(socket.enable(SOL_SOCKET, SO_REUSEADDR));
  if (bind(socket.fd(), local.get(), local.length) != 0 || ::listen(socket.fd(), SOMAXCONN) != 0) {
    return os_error(action);
  }
  return socket;
}

Result<Address> Socket::local_address() const {
  Address address;
  if (getsockname(fd(), address.get(), &address.length) != 0) return os_error("getsockname");
  return address;
}

Status Socket::disable_nagle() const {
  return enable(IPPROTO_TCP, TCP_NODELAY);
}

Status Socket::enable(int level, int option) const {
  const int on = 1;
  if (setsockopt(fd(), level, option, &on, sizeof on) != 0) return os_error("setsockopt");
  return {};
}

Status Socket::send_all(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes = bytes.subspan(count);
    } else if (errno != EINTR) {
      return os_error("send");
    }
  }
  return {};
}

}  // namespace example
