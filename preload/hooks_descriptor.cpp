// Closing, copying and controlling descriptors, and handing them to stdio.
#include <linux/sockios.h>

#include <climits>
#include <cstdarg>

#include <stdio_ext.h>
#include <sys/mman.h>
#include "preload/allocator.hpp"
#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/inherited_sockets.hpp"
#include "preload/provisional_sockets.hpp"
#include "preload/stdio_redirects.hpp"
#include "preload/vfork_parent.hpp"
#include "provider/engine.hpp"

extern "C" int __vdprintf_chk(int, int, const char*, va_list);

IBWSD_NEXT(__vdprintf_chk)
IBWSD_NEXT(close_range)
IBWSD_NEXT(closefrom)
IBWSD_NEXT(dup)
IBWSD_NEXT(dup2)
IBWSD_NEXT(dup3)
IBWSD_NEXT(fdopen)
IBWSD_NEXT(fclose)
IBWSD_NEXT(ioctl)
IBWSD_NEXT(mlockall)

namespace ibwsd {
namespace {

// The program did not open them, so to it they are not open.
bool is_ours(int fd) {
  return is_private(fd) && !this_thread.inside;
}

// The child of vfork uses its copies past the hooks, as when it reports that exec has failed.
void before_use_by_child(int fd) {
  const Pin file = Descriptors::pin(fd);
  if (file && file->socket && file->socket->intercepted()) {
    VforkParent::ask([&](const VforkParent::Send& /*send*/) {
      Returning brief{file, Teardown::Use::kBrief};
      return_to_kernel(std::span(&brief, 1), "dup in the child of vfork");
    });
  }
}

int track_copy(int fd, int copy) {
  if (copy >= 0 && copy != fd && Descriptors::may_change(fd)) {
    enter([&] {
      const Pin file = Descriptors::pin(fd);
      if (file && (!Descriptors::add_copy(copy, *file) ||
                   (file.tracked_socket() != nullptr && !stdio_sees_hooks(copy)))) {
        return_to_kernel(file,
                         stdio_sees_hooks(copy) ? "a descriptor number that is too high" : "stdio");
      }
    });
  } else if (copy >= 0 && Descriptors::any() && !this_thread.inside &&
             Descriptors::are_borrowed()) {
    note_copy_in_child(copy);
    if (Descriptors::concerns_us(fd)) {
      enter([&] { before_use_by_child(fd); });
    }
  } else if (copy != fd) {
    forget_stale(copy);
  }
  return copy;
}

// A descriptor that the service thread opens has the lowest free number until it is made private.
// The program may know that number to be free, and must not replace the descriptor there.
template <typename Kernel>
int while_no_descriptor_opens(Kernel kernel) {
  Engine* engine = Engine::running();
  if (engine == nullptr || this_thread.inside || !Descriptors::belong_to_this_process()) {
    return kernel();
  }
  return with_errno(enter(-ENOMEM, [&] {
    const Guard guard(engine->loop().control());
    const int result = kernel();
    return result >= 0 ? result : -errno;
  }));
}

template <typename Kernel>
int copy_onto(int fd, int target, Kernel kernel) {
  // Another thread may be about to use the number, so it cannot be given up. Above the limit the
  // kernel refuses anyway.
  if (is_ours(target) && target < getdtablesize() && Descriptors::belong_to_this_process()) {
    return with_errno(real::fcntl(fd, F_GETFD) >= 0 ? -EBUSY : -EBADF);
  }
  if (fd != target && Descriptors::concerns_us(target) && real::fcntl(fd, F_GETFD) >= 0) {
    // If an inline call has closed the target, the library must not take the copy for its socket.
    const bool is_open =
        while_no_descriptor_opens([&] { return real::fcntl(target, F_GETFD); }) >= 0;
    is_open ? before_closing(target) : void(forget_stale(target));
  }
  return track_copy(fd, while_no_descriptor_opens(kernel));
}

template <typename Action>
void with_socket(int fd, Action action) {
  if (Descriptors::concerns_us(fd)) {
    enter([&] {
      if (const Pin file = Descriptors::pin(fd); file.tracked_socket() != nullptr) {
        action(*file->socket);
      }
    });
  }
}

void set_nonblocking(int fd, bool nonblocking) {
  const bool is_done = ProvisionalSockets::serve(fd, [&](ProvisionalFile& file) {
    file.provisional.set_nonblocking(nonblocking);
    return true;
  });
  if (!is_done) {
    with_socket(fd, [&](Socket& socket) { socket.io.set_nonblocking(nonblocking); });
  }
}

void set_inheritable(int fd, bool is_inheritable) {
  if (is_inheritable) {
    with_socket(fd, [](Socket& socket) { socket.teardown.mean_to_pass_on(); });
  }
  if (Descriptors::concerns_us(fd) && Descriptors::provisional_file(fd) == nullptr) {
    after_writing_flags(fd, fd);
  }
}

int control(int fd, int command, void* argument) {
  const auto number = static_cast<int>(reinterpret_cast<intptr_t>(argument));
  // Only the kernel can send SIGIO.
  if (command == F_SETFL && (number & O_ASYNC) != 0) {
    lose_sight_of(fd, "O_ASYNC");
  }
  const int result = real::fcntl(fd, command, argument);
  if (command == F_DUPFD || command == F_DUPFD_CLOEXEC) {
    return track_copy(fd, result);
  }
  if (command == F_SETFL && result == 0) {
    set_nonblocking(fd, (number & O_NONBLOCK) != 0);
  } else if (command == F_SETFD && result == 0) {
    set_inheritable(fd, (number & FD_CLOEXEC) == 0);
  }
  return result;
}

// Calls `close_part` for each run of descriptors in the range that has none of the library's.
template <typename ClosePart>
int close_around_ours(unsigned first, unsigned last, ClosePart close_part) {
  if (Descriptors::any() && Descriptors::belong_to_this_process()) {
    enter([&] { Descriptors::remove_range(first, last); });
  } else {
    Descriptors::note_change_by_child(first, last);
  }
  while (first <= INT_MAX) {
    const int ours = next_private(static_cast<int>(first));
    if (ours < 0 || static_cast<unsigned>(ours) > last) {
      break;
    }
    if (static_cast<unsigned>(ours) > first && close_part(first, ours - 1) != 0) {
      return -1;
    }
    first = ours + 1;
  }
  return first <= last ? close_part(first, last) : 0;
}

}  // namespace

IBWSD_HOOK int close(int fd) {
  if (is_ours(fd)) {
    return with_errno(-EBADF);
  }
  if (!Descriptors::may_change(fd)) {
    before_closing(fd);
    return real::close(fd);
  }
  // A cancelled close leaves the descriptor open, so there is no way back after this.
  pthread_testcancel();
  const NoCancellation no_cancellation;
  enter([&] { Descriptors::remove(fd); });
  return real::close(fd);
}

IBWSD_HOOK int close_range(unsigned first, unsigned last, int flags) noexcept {
  if (this_thread.inside || first > last || (flags & ~CLOSE_RANGE_UNSHARE) != 0) {
    const int result = real::close_range(first, last, flags);
    if (result == 0) {
      after_writing_flags(first, last);
    }
    return result;
  }
  return close_around_ours(
      first, last, [&](unsigned from, unsigned to) { return real::close_range(from, to, flags); });
}

IBWSD_HOOK void closefrom(int first) noexcept {
  if (this_thread.inside) {
    real::closefrom(first);
    return;
  }
  close_around_ours(std::max(first, 0), UINT_MAX, [](unsigned from, unsigned to) {
    if (to == UINT_MAX) {
      real::closefrom(static_cast<int>(from));
    } else if (real::close_range(from, to, 0) != 0) {
      for (unsigned fd = from; fd <= to; ++fd) {
        real::close(static_cast<int>(fd));
      }
    }
    return 0;
  });
}

IBWSD_HOOK int dup(int fd) noexcept {
  return track_copy(fd, real::dup(fd));
}

IBWSD_HOOK int dup2(int fd, int target) noexcept {
  return copy_onto(fd, target, [&] { return real::dup2(fd, target); });
}

IBWSD_HOOK int dup3(int fd, int target, int flags) noexcept {
  const auto kernel = [&] { return real::dup3(fd, target, flags); };
  return (flags & ~O_CLOEXEC) == 0 ? copy_onto(fd, target, kernel) : kernel();
}

// Every command takes at most one word, and one that was not passed is never used.
#define IBWSD_FCNTL(name)                         \
  IBWSD_HOOK int name(int fd, int command, ...) { \
    va_list rest;                                 \
    va_start(rest, command);                      \
    void* argument = va_arg(rest, void*);         \
    va_end(rest);                                 \
    return control(fd, command, argument);        \
  }

IBWSD_FCNTL(fcntl)
IBWSD_FCNTL(fcntl64)

IBWSD_HOOK int ioctl(int fd, unsigned long request, ...) noexcept {
  va_list rest;
  va_start(rest, request);
  int* argument = va_arg(rest, int*);
  va_end(rest);
  if (request == FIOASYNC && Descriptors::concerns_us(fd) && guarded_load(argument) != 0) {
    lose_sight_of(fd, "FIOASYNC");
  }
  const int result = real::ioctl(fd, request, argument);
  if (result != 0 || !Descriptors::concerns_us(fd)) {
    return result;
  }
  if (request == FIONBIO) {
    set_nonblocking(fd, *argument != 0);
    return 0;
  }
  if (request == FIOCLEX || request == FIONCLEX) {
    set_inheritable(fd, request == FIONCLEX);
    return 0;
  }
  if (Descriptors::provisional_file(fd) != nullptr) {
    return 0;
  }
  with_socket(fd, [&](Socket& socket) {
    std::optional<size_t> count;
    if (request == SIOCINQ) {
      count = socket.io.unread();
    } else if (request == SIOCOUTQ || request == SIOCOUTQNSD) {
      count = socket.io.unsent();
    }
    if (count) {
      *argument = static_cast<int>(*count);
    }
  });
  return 0;
}

// The descriptor table has room for a million, and would take 8 MiB. The heap would take 6 more.
IBWSD_HOOK int mlockall(int flags) noexcept {
  const int result = real::mlockall(flags);
  if (result == 0 && !this_thread.inside && Descriptors::belong_to_this_process()) {
    enter(Descriptors::unlock_unused_memory);
    enter(free_unused_heap);
  }
  return result;
}

IBWSD_HOOK FILE* fdopen(int fd, const char* mode) noexcept {
  if (Descriptors::concerns_us(fd) && !enter(false, redirect_stdio)) {
    lose_sight_of(fd, "fdopen");
  }
  return real::fdopen(fd, mode);
}

IBWSD_HOOK int fclose(FILE* stream) {
  bool flushed = true;
  if (Descriptors::any()) {
    const int saved_errno = errno;
    // What libc would flush on closing must go before the stream's end.
    flushed =
        !Descriptors::concerns_us(fileno(stream)) || __fpending(stream) == 0 || fflush(stream) == 0;
    const int error = flushed ? saved_errno : errno;
    before_closing(fileno(stream));
    errno = error;
  }
  return real::fclose(stream) == 0 && flushed ? 0 : EOF;
}

IBWSD_HOOK int __vdprintf_chk(int fd, int fortified, const char* format, va_list rest) {
  lose_sight_of(fd, "dprintf");
  return real::__vdprintf_chk(fd, fortified, format, rest);
}

IBWSD_HOOK int vdprintf(int fd, const char* format, va_list rest) {
  return __vdprintf_chk(fd, 0, format, rest);
}

IBWSD_HOOK int __dprintf_chk(int fd, int fortified, const char* format, ...) {
  va_list rest;
  va_start(rest, format);
  const int result = __vdprintf_chk(fd, fortified, format, rest);
  va_end(rest);
  return result;
}

IBWSD_HOOK int dprintf(int fd, const char* format, ...) {
  va_list rest;
  va_start(rest, format);
  const int result = __vdprintf_chk(fd, 0, format, rest);
  va_end(rest);
  return result;
}

}  // namespace ibwsd
