#pragma once

#include <infiniband/ib.h>
#include <netinet/in.h>

#include <span>

#include "tools/sim/common/fabric.hpp"

namespace ibwsd::sim {

// An IPv4, IPv6 or InfiniBand socket address, or none.
class Address {
 public:
  Address() = default;
  // Nothing unless the size is exactly that of the address's family.
  static std::optional<Address> parse(const void* storage, size_t size);
  static Address wildcard(sa_family_t family);
  static Address from_ip(sa_family_t family, const in6_addr& ip);
  static Address from_gid(const ibv_gid& gid, uint16_t port_space, uint16_t port);

  sa_family_t family() const { return storage_.generic.sa_family; }
  std::span<const std::byte> bytes() const;
  uint16_t port() const;
  void set_port(uint16_t port);

  // The GID of an AF_IB address, and the IPv4-mapped form of an IPv4 one.
  in6_addr host() const;
  ibv_gid gid() const;
  bool is_ipv4() const;
  bool is_wildcard() const;
  bool same_host(const Address& other) const;
  // The port that has this address, or kNoPort.
  PortId owner(const Fabric& fabric) const;

 private:
  union {
    sockaddr_ib ib;
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr generic;
  } storage_{};
};

}  // namespace ibwsd::sim
