#pragma once

#include "provider/transport/rdma/verbs/cm_channel.hpp"
#include "provider/transport/rdma/verbs/device.hpp"

namespace ibwsd {

constexpr int mtu_bytes(uint8_t code) {
  return 128 << code;
}

// The largest MTU that this end can use on the identifier's route, as InfiniBand's code. `port` is
// the one to which the identifier is bound. The peer's port may allow less.
uint8_t local_mtu(const CmId& id, const Device& device, const Port& port);

}  // namespace ibwsd
