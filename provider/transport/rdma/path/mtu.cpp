#include "provider/transport/rdma/path/mtu.hpp"

#include <algorithm>

#include "provider/support/endpoint.hpp"

namespace ibwsd {
namespace {

// The most that RoCE adds to a payload. Linux derives a port's MTU with the same figure.
constexpr int kRoceHeaderBytes = 96;

// Connecting a datagram socket looks the route up, and sends nothing.
std::optional<int> ip_route_mtu(const rdma_addr& addresses) {
  const auto local = Endpoint::from(addresses.src_storage);
  const auto peer = Endpoint::from(addresses.dst_storage);
  if (!local || !peer) {
    return std::nullopt;
  }
  constexpr uint16_t kRocePort = 4791;
  sockaddr_storage source = local->with_port(0).to_sockaddr();
  sockaddr_storage destination = peer->with_port(kRocePort).to_sockaddr();
  const PrivateFd probe(socket(peer->family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const bool ipv4 = peer->family == AF_INET;
  int bytes = 0;
  socklen_t size = sizeof bytes;
  if (!probe || bind(probe.get(), as_sockaddr(source), sizeof source) != 0 ||
      connect(probe.get(), as_sockaddr(destination), sizeof destination) != 0 ||
      getsockopt(probe.get(), ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_MTU : IPV6_MTU, &bytes,
                 &size) != 0) {
    return std::nullopt;
  }
  return bytes;
}

}  // namespace

uint8_t local_mtu(const CmId& id, const Device& device, const Port& port) {
  uint8_t mtu = std::min({id.path().mtu, device.best_mtu(), port.mtu});
  // On RoCE the kernel's path has the MTU of the client's interface, whatever the route says.
  if (const auto room = port.infiniband ? std::nullopt : ip_route_mtu(id.get()->route.addr)) {
    while (mtu > IBV_MTU_256 && mtu_bytes(mtu) + kRoceHeaderBytes > *room) {
      --mtu;
    }
  }
  return std::max<uint8_t>(mtu, IBV_MTU_256);
}

}  // namespace ibwsd
