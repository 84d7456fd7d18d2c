#pragma once

#include "tools/sim/adapter/device.hpp"

// Which changes ibv_modify_qp allows an RC QP.
namespace ibwsd::sim {

bool is_legal_transition(ibv_qp_state from, ibv_qp_state to, int mask);
bool are_legal_values(const Device& device, const ibv_qp_attr& wanted, int mask);
void copy_attributes(const ibv_qp_attr& from, int mask, ibv_qp_attr& to);

// The port that an address vector leads to, or kNoPort.
PortId destination_of(const Fabric& fabric, const ibv_ah_attr& address);

}  // namespace ibwsd::sim
