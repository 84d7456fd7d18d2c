// The libc calls that would close the simulator's own descriptors.

#include <sys/syscall.h>

#include <algorithm>
#include <climits>

#include "tools/sim/adapter/entry.hpp"
#include "tools/sim/adapter/hooks.hpp"

namespace ibwsd::sim {
namespace {

// Calls `close_run` for each run of the range that holds no kept descriptor.
template <typename CloseRun>
int close_around_kept(unsigned first, unsigned last, CloseRun close_run) {
  for (auto kept = KeptDescriptor::next(first); kept && *kept <= last;
       kept = KeptDescriptor::next(first)) {
    if (*kept > first && close_run(first, *kept - 1) != 0) return -1;
    first = *kept + 1;
  }
  return first <= last ? close_run(first, last) : 0;
}

int close_range_but_kept(unsigned first, unsigned last, int flags) {
  if (first > last) return libc::close_range(first, last, flags);
  return close_around_kept(first, last, [flags](unsigned from, unsigned to) {
    return libc::close_range(from, to, flags);
  });
}

}  // namespace

// The program did not open it, so to the program it is not open.
IBWSD_SIM_EXPORT int close(int fd) {
  return KeptDescriptor::is_kept(fd) ? fail_with(EBADF) : libc::close(fd);
}

IBWSD_SIM_EXPORT int close_range(unsigned first, unsigned last, int flags) noexcept {
  return close_range_but_kept(first, last, flags);
}

IBWSD_SIM_EXPORT void closefrom(int first) noexcept {
  close_around_kept(std::max(first, 0), UINT_MAX, [](unsigned from, unsigned to) {
    if (to == UINT_MAX) {
      libc::closefrom(static_cast<int>(from));
    } else if (libc::close_range(from, to, 0) != 0) {
      // Linux before 5.9.
      for (unsigned fd = from; fd <= to; ++fd) libc::close(static_cast<int>(fd));
    }
    return 0;
  });
}

// Another thread may be about to use the number, so it cannot be given up.
IBWSD_SIM_EXPORT int dup2(int fd, int target) noexcept {
  return KeptDescriptor::is_kept(target) ? fail_with(EBUSY) : libc::dup2(fd, target);
}

IBWSD_SIM_EXPORT int dup3(int fd, int target, int flags) noexcept {
  return KeptDescriptor::is_kept(target) ? fail_with(EBUSY) : libc::dup3(fd, target, flags);
}

std::optional<long> closing_syscall(long number, const SyscallWords& words) {
  if (number == SYS_close && KeptDescriptor::is_kept(static_cast<int>(words[0]))) {
    return fail_with(EBADF);
  }
  if (number == SYS_close_range) {
    return close_range_but_kept(static_cast<unsigned>(words[0]), static_cast<unsigned>(words[1]),
                                static_cast<int>(words[2]));
  }
  return std::nullopt;
}

}  // namespace ibwsd::sim
