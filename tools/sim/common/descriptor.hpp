#pragma once

#include "provider/support/unique_fd.hpp"
#include "tools/sim/common/libc.hpp"

namespace ibwsd::sim {

// The hooks of close, the adapter's and those of a library in front of it, must not see these.
using Descriptor = BasicUniqueFd<libc::close>;

}  // namespace ibwsd::sim
