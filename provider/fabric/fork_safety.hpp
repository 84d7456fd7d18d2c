#pragma once

#include "provider/support/result.hpp"

// Before Linux 5.12, fork makes pinned pages copy-on-write like any other. The parent's next write
// then goes to a copy that the adapter does not see.
namespace ibwsd {

// Has libibverbs keep the driver's queues from children, where the kernel needs that. Call it
// before a device is opened. It fails if the program has already pinned memory without protection.
Status protect_queues_from_fork();
// False until protect_queues_from_fork() has run.
bool kernel_copies_on_fork();

}  // namespace ibwsd
