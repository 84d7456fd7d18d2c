#pragma once

#include <string>

#include "tools/sim/manager/hardware.hpp"
#include "tools/sim/manager/ibacm.hpp"

namespace ibwsd::sim {

std::string status_json(const Fabric& fabric, const Hardware& hardware, const Ledger& ledger,
                        const SubnetAdministrator& sa, CmDevice& cm, const Ibacm& ibacm);

}  // namespace ibwsd::sim
