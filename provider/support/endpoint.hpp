#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace ibwsd {

// An IP address and port. IPv4-mapped IPv6 addresses count as the IPv4 ones they are on the wire.
struct Endpoint {
  sa_family_t family = AF_UNSPEC;
  uint16_t port = 0;
  std::array<uint8_t, 16> address{};
  uint32_t scope = 0;

  static std::optional<Endpoint> from(const sockaddr_storage& storage);
  static std::optional<Endpoint> from(const sockaddr* address, socklen_t size);
  static std::optional<Endpoint> local_of(int socket);
  static std::optional<Endpoint> peer_of(int socket);

  sockaddr_storage to_sockaddr() const;
  Endpoint with_port(uint16_t other) const { return {family, other, address, scope}; }
  bool is_loopback() const;
  std::string text() const;

  auto operator<=>(const Endpoint&) const = default;
};

struct Ends {
  Endpoint local;
  Endpoint peer;

  // Both are in one network namespace, as far as the addresses show.
  bool are_local() const { return peer.is_loopback() || peer.address == local.address; }
  std::string text() const { return local.text() + " > " + peer.text(); }
  auto operator<=>(const Ends&) const = default;
};

void ends_fields(auto& codec, auto& ends) {
  for (auto* end : {&ends.local, &ends.peer}) {
    codec(end->family, end->port, end->address, end->scope);
  }
}

inline sockaddr* as_sockaddr(sockaddr_storage& storage) {
  return reinterpret_cast<sockaddr*>(&storage);
}

}  // namespace ibwsd
