#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ibwsd::sim {

// Servers such as nginx wipe their environment before they use a socket, so the hooks call this
// at their first chance.
void remember_environment();

// Empty outside a fabric.
std::string_view fabric_address();
// Nothing if IBWSD_SIM_HOST names no host.
std::optional<uint8_t> current_host();
// RDMAV_ALLOW_DISASSOC_DESTROY as it was at the first call, which is when devices are first listed.
bool destroys_on_dead_devices();
// Whether the environment makes libibverbs call ibv_fork_init by itself.
bool asks_for_fork_safety();

}  // namespace ibwsd::sim
