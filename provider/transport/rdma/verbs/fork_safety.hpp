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

// libibverbs counts protected pages by address, and a child inherits the counts but not the pages.
// A queue of the child's at such an address would get no protection, so these two keep the
// addresses taken. They run last before fork and first after it, for one fork at a time.
void note_mappings_before_fork();
void reserve_mappings_after_fork(bool in_child);

}  // namespace ibwsd
