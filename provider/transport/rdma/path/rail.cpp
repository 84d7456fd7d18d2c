#include "provider/transport/rdma/path/rail.hpp"

#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>

#include <bit>
#include <cstring>

namespace ibwsd {

sockaddr_storage Fabric::address_of(const Gid& rail, uint16_t port) const {
  sockaddr_storage storage{};
  if (infiniband) {
    sockaddr_ib address{};
    address.sib_family = AF_IB;
    address.sib_pkey = htobe16(pkey);
    rail.to_bytes(address.sib_addr.sib_raw);
    std::memcpy(&storage, &address, sizeof address);
    return with_port(storage, port);
  }
  sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  rail.to_bytes(address.sin6_addr.s6_addr);
  std::memcpy(&storage, &address, sizeof address);
  // The connection manager takes no IPv4-mapped address.
  return Endpoint::from(storage).value_or(Endpoint{}).to_sockaddr();
}

Gid gid_form_of(const Endpoint& address) {
  const auto& bytes = address.address;
  return address.family == AF_INET
             ? Gid{.guid = {0, 0, 0xff, 0xff, bytes[0], bytes[1], bytes[2], bytes[3]}}
             : std::bit_cast<Gid>(bytes);
}

uint16_t port_of(const sockaddr_storage& address) {
  if (const auto ip = Endpoint::from(address)) {
    return ip->port;
  }
  sockaddr_ib native{};
  std::memcpy(&native, &address, sizeof native);
  return static_cast<uint16_t>(be64toh(native.sib_sid));
}

sockaddr_storage with_port(sockaddr_storage address, uint16_t port) {
  if (address.ss_family == AF_IB) {
    sockaddr_ib native{};
    std::memcpy(&native, &address, sizeof native);
    native.sib_sid = htobe64(RDMA_IB_IP_PS_TCP | port);
    native.sib_sid_mask = htobe64(port != 0 ? UINT64_MAX : RDMA_IB_IP_PS_MASK);
    std::memcpy(&address, &native, sizeof native);
  } else {
    static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
    sockaddr_in ip{};
    std::memcpy(&ip, &address, sizeof ip);
    ip.sin_port = htons(port);
    std::memcpy(&address, &ip, sizeof ip);
  }
  return address;
}

}  // namespace ibwsd
