#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <span>
#include <string>

#include "examples/support/errors.hpp"
#include "provider/support/unique_fd.hpp"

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

  static Result<Socket> connect(const Address& peer);
  static Result<Socket> listen(const Address& local);

  int fd() const { return fd_.get(); }
  int release() { return fd_.release(); }

  Result<Address> local_address() const;
  Status disable_nagle() const;
  Status send_all(std::span<const std::byte> bytes) const;

 private:
  static Result<Socket> open_for(const Address& address);
  Status enable(int level, int option) const;

  ibwsd::UniqueFd fd_;
};

}  // namespace example
