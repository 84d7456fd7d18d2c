// The calls that make descriptors of no concern to the library. A socket that was closed past the
// hooks is still in the table, and must leave it before its number names something else.
#include <pty.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>

#include <cstdarg>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"

// The forms that _FORTIFY_SOURCE calls.
extern "C" int __open_2(const char*, int);
extern "C" int __open64_2(const char*, int);
extern "C" int __openat_2(int, const char*, int);
extern "C" int __openat64_2(int, const char*, int);

namespace ibwsd {
namespace {

int opened_pair(int result, const int* first, const int* second) {
  if (result == 0) {
    forget_stale(*first);
    forget_stale(*second);
  }
  return result;
}

}  // namespace
}  // namespace ibwsd

// NOLINTBEGIN(bugprone-macro-parentheses)
#define IBWSD_OPENS(Result, name, parameters, ...)              \
  IBWSD_NEXT(name)                                              \
  IBWSD_HOOK Result name parameters {                           \
    return ibwsd::forget_stale(ibwsd::real::name(__VA_ARGS__)); \
  }

#define IBWSD_OPENS_PAIR(name, parameters, ...)                                \
  IBWSD_NEXT(name)                                                             \
  IBWSD_HOOK int name parameters noexcept {                                    \
    return ibwsd::opened_pair(ibwsd::real::name(__VA_ARGS__), ends, ends + 1); \
  }

// A mode that was not passed is never used.
#define IBWSD_OPENS_WITH_MODE(name, parameters, ...)                  \
  IBWSD_NEXT(name)                                                    \
  IBWSD_HOOK int name parameters {                                    \
    va_list rest;                                                     \
    va_start(rest, flags);                                            \
    const mode_t mode = va_arg(rest, mode_t);                         \
    va_end(rest);                                                     \
    return ibwsd::forget_stale(ibwsd::real::name(__VA_ARGS__, mode)); \
  }
// NOLINTEND(bugprone-macro-parentheses)

IBWSD_OPENS_WITH_MODE(open, (const char* path, int flags, ...), path, flags)
IBWSD_OPENS_WITH_MODE(open64, (const char* path, int flags, ...), path, flags)
IBWSD_OPENS_WITH_MODE(openat, (int at, const char* path, int flags, ...), at, path, flags)
IBWSD_OPENS_WITH_MODE(openat64, (int at, const char* path, int flags, ...), at, path, flags)

IBWSD_OPENS(int, __open_2, (const char* path, int flags), path, flags)
IBWSD_OPENS(int, __open64_2, (const char* path, int flags), path, flags)
IBWSD_OPENS(int, __openat_2, (int at, const char* path, int flags), at, path, flags)
IBWSD_OPENS(int, __openat64_2, (int at, const char* path, int flags), at, path, flags)
IBWSD_OPENS(int, creat, (const char* path, mode_t mode), path, mode)
IBWSD_OPENS(int, creat64, (const char* path, mode_t mode), path, mode)
IBWSD_OPENS(FILE*, fopen, (const char* path, const char* mode), path, mode)
IBWSD_OPENS(FILE*, fopen64, (const char* path, const char* mode), path, mode)
IBWSD_OPENS(FILE*, tmpfile, ())
IBWSD_OPENS(FILE*, tmpfile64, ())
IBWSD_OPENS(int, mkstemp, (char* name), name)
IBWSD_OPENS(int, mkstemp64, (char* name), name)
IBWSD_OPENS(int, mkostemp, (char* name, int flags), name, flags)
IBWSD_OPENS(int, mkostemp64, (char* name, int flags), name, flags)
IBWSD_OPENS(int, mkstemps, (char* name, int suffix), name, suffix)
IBWSD_OPENS(int, mkstemps64, (char* name, int suffix), name, suffix)
IBWSD_OPENS(int, mkostemps, (char* name, int suffix, int flags), name, suffix, flags)
IBWSD_OPENS(int, mkostemps64, (char* name, int suffix, int flags), name, suffix, flags)
IBWSD_OPENS(int, memfd_create, (const char* name, unsigned flags) noexcept, name, flags)
IBWSD_OPENS(int, shm_open, (const char* name, int flags, mode_t mode), name, flags, mode)
IBWSD_OPENS(int, posix_openpt, (int flags), flags)
IBWSD_OPENS(int, eventfd, (unsigned count, int flags) noexcept, count, flags)
IBWSD_OPENS(int, timerfd_create, (clockid_t clock, int flags) noexcept, clock, flags)
IBWSD_OPENS(int, signalfd, (int fd, const sigset_t* mask, int flags) noexcept, fd, mask, flags)
IBWSD_OPENS(int, inotify_init, () noexcept)
IBWSD_OPENS(int, inotify_init1, (int flags) noexcept, flags)

IBWSD_OPENS_PAIR(pipe, (int ends[2]), ends)
IBWSD_OPENS_PAIR(pipe2, (int ends[2], int flags), ends, flags)
IBWSD_OPENS_PAIR(socketpair, (int domain, int type, int protocol, int ends[2]), domain, type,
                 protocol, ends)

IBWSD_NEXT(openpty)
IBWSD_HOOK int openpty(int* master, int* slave, char* name, const termios* modes,
                       const winsize* size) noexcept {
  return ibwsd::opened_pair(ibwsd::real::openpty(master, slave, name, modes, size), master, slave);
}
