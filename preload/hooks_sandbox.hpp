#pragma once

#include "preload/hooks_clone.hpp"

namespace ibwsd {

// Withdraws from the process if this system call installs a seccomp filter that would refuse one of
// the library's own.
void prepare_for_sandbox(long number, const Words& words);

}  // namespace ibwsd
