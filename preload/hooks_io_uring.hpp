#pragma once

#include <optional>

#include "preload/hooks_sandbox.hpp"

namespace ibwsd {

// For syscall(). Prepares for one of io_uring's calls, and gives the result if it has made it too.
std::optional<long> make_ring_call(long number, const Words& words);

}  // namespace ibwsd
