#pragma once

#include <netinet/in.h>

#include <optional>
#include <string_view>

#include "tools/sim/common/fabric.hpp"

// How the ports are named: by device, GID, LID and IP address.
namespace ibwsd::sim {

struct DeviceLayout {
  PortId first_port;
  uint8_t port_count;
  uint64_t node_guid;
  uint64_t system_guid;

  // Port numbers start at 1.
  PortId port(unsigned number) const {
    return number >= 1 && number <= port_count ? static_cast<PortId>(first_port + number - 1)
                                               : kNoPort;
  }
  uint8_t number_of(PortId id) const { return static_cast<uint8_t>(id - first_port + 1); }
};

DeviceLayout device_of(const Fabric& fabric, PortId port);
DeviceLayout iwarp_layout(uint8_t host);
uint64_t default_port_guid(Profile profile, PortId port);
std::optional<uint8_t> parse_host(std::string_view name);

// IPv4 addresses are given in their IPv4-mapped form.
in6_addr ipv4_of(PortId port);
PortId port_with_ip(const in6_addr& address);
in6_addr iwarp_ipv4_of(uint8_t host);
std::optional<uint8_t> host_with_iwarp_ip(const in6_addr& address);

inline constexpr int kGidTableSize = 4;
// All zeroes for an unused entry.
ibv_gid gid_of(const Fabric& fabric, PortId port, int index = 0);
std::optional<uint8_t> gid_index(const Fabric& fabric, PortId port, const ibv_gid& gid);
PortId port_with_gid(const Fabric& fabric, const ibv_gid& gid);
PortId port_with_lid(const Fabric& fabric, uint16_t lid);

}  // namespace ibwsd::sim
