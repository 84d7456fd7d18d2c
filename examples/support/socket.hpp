#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "examples/support/result.hpp"

namespace example {

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  // 127.0.0.1:7000 or [::1]:7000
  std::string text() const;
};

// `host` is a name, or an IPv4 or IPv6 address.
Result<Address> resolve(const std::string& host, int port);

class Socket {
 public:
  explicit Socket(int fd) : fd_(fd) {}
  Socket(Socket&& other) noexcept : fd_(other.release()) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  static Result<Socket> connect(const Address& peer);
  static Result<Socket> listen(const Address& local);

  int fd() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

  Result<Address> local_address() const;
  Status disable_nagle() const;
  Status send_all(std::span<const std::byte> bytes) const;

 private:
  static Result<Socket> open_for(const Address& address);
  Status enable(int level, int option) const;

  int fd_;
};

}  // namespace example
