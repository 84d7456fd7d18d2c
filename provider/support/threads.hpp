// What the library needs to know of the process's threads.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace ibwsd {

// glibc ends a process when the last thread in its count ends. A thread that holds one of these is
// left out of that count, and so keeps no process alive.
class UncountedThread {
 public:
  // Call before starting the thread: the first call takes the loader's lock.
  static void prepare();
  UncountedThread();
  UncountedThread(const UncountedThread&) = delete;
  ~UncountedThread();
};

// As glibc counts them, or 0 if that cannot be told.
unsigned program_threads();
inline bool is_only_thread() {
  return program_threads() == 1;
}

// Enough for the service thread. The default of 8 MiB would count against the program's RLIMIT_AS.
size_t modest_stack_size();

// Waits until the kernel, too, has let go of a thread that was joined.
void await_thread_release(pid_t thread);

// Whether the thread is in one of the program's signal handlers. That may have interrupted malloc,
// so nothing that uses libc's heap may be called, and rdma-core does use it.
bool in_signal_handler();

}  // namespace ibwsd
