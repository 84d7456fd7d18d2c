#pragma once

#include <array>
#include <optional>

namespace ibwsd {

// The arguments of a call through syscall().
using Words = std::array<long, 6>;

// Makes the call, if it is one that starts a process, ends a thread or changes namespaces.
std::optional<long> make_process_call(long number, const Words& words);

}  // namespace ibwsd
