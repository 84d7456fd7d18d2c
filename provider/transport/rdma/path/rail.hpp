#pragma once

#include <sys/socket.h>

#include "provider/support/endpoint.hpp"
#include "provider/transport/rdma/path/path.hpp"

// A rail is one port of a host. It goes by its GID; on RoCE, that holds one of its IP addresses.
namespace ibwsd {

struct RailPair {
  Gid local;
  Gid remote;

  static RailPair of(const Path& path) { return {path.local, path.remote}; }
  auto operator<=>(const RailPair&) const = default;
};

// What all the rails of a connection have in common.
struct Fabric {
  bool infiniband = true;
  uint16_t pkey = 0;

  // For the connection manager; port 0 is any. On InfiniBand this needs no IP address on the rail.
  sockaddr_storage address_of(const Gid& rail, uint16_t port) const;
};

// An IP address as RoCE has it in a GID.
Gid gid_form_of(const Endpoint& address);
// The RDMA port of an address of either kind.
uint16_t port_of(const sockaddr_storage& address);
sockaddr_storage with_port(sockaddr_storage address, uint16_t port);

}  // namespace ibwsd
