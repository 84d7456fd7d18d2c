#pragma once

#include <string>

#include "tools/sim/cm/device.hpp"
#include "tools/sim/manager/ledger.hpp"

namespace ibwsd::sim {

std::string status_json(const Fabric& fabric, const Ledger& ledger, const SubnetAdministrator& sa,
                        CmDevice& cm);

}  // namespace ibwsd::sim
