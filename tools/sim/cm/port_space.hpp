#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "tools/sim/cm/id.hpp"

namespace ibwsd::sim {

// Which ids hold which RDMA port numbers, on each host.
class PortSpaces {
 public:
  // These two return an errno value, or zero.
  // Takes the port of the id's source address, or chooses one if that is zero.
  int claim(CmId& id, bool privileged);
  // A listener shares its port with no one, whatever it said about reuse.
  int make_exclusive(CmId& id);
  void release(const CmId& id);

  CmId* find_listener(uint8_t host, uint16_t port_space, const Address& destination) const;

 private:
  using Key = std::tuple<uint8_t, uint16_t, uint16_t>;

  static Key key_of(const CmId& id) { return {id.host, id.port_space, id.source.port()}; }
  int check_conflicts(const CmId& id, bool reuse) const;
  bool choose_port(CmId& id);

  std::map<Key, std::vector<CmId*>> holders_;
  unsigned ports_chosen_ = 0;
};

}  // namespace ibwsd::sim
