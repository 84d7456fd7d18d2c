// What each part of the library does around fork.
#pragma once

namespace ibwsd {

// Registers the handlers with libc. Call before the first descriptor is tracked.
void follow_forks();
// The handlers themselves, for the kinds of fork that libc runs none for.
void before_fork();
void after_fork(bool in_child);
// For a process with one thread that the library leaves: drops what the child of fork would.
void drop_process_state();

}  // namespace ibwsd
