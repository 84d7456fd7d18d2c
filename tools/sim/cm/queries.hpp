#pragma once

#include "tools/sim/cm/id.hpp"

// The rdma_cm commands that only read an id. Each returns an errno value, or zero.
namespace ibwsd::sim {

int query_id(const Fabric& fabric, const CmId& id, uint32_t option, Payload& response);
// What rdma_init_qp_attr gives for a move to `state`.
int query_qp_attributes(const Fabric& fabric, const CmId& id, uint32_t state, Payload& response);

}  // namespace ibwsd::sim
