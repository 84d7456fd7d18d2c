#include <sys/syscall.h>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/epoll_set.hpp"
#include "preload/listeners.hpp"
#include "preload/manifest.hpp"
#include "preload/provisional_sockets.hpp"
#include "preload/set_wait.hpp"

IBWSD_NEXT(epoll_create)
IBWSD_NEXT(epoll_create1)
IBWSD_NEXT(epoll_pwait2)
IBWSD_NEXT(epoll_wait)

namespace ibwsd {
namespace {

// glibc has the function from 2.35. Before that, a program gets here by syscall() or dlsym().
int kernel_pwait2(int set, epoll_event* events, int most, const timespec* limit,
                  const sigset_t* mask) {
  if (real::epoll_pwait2.get() != nullptr) {
    return real::epoll_pwait2(set, events, most, limit, mask);
  }
  return static_cast<int>(real::syscall(SYS_epoll_pwait2, long{set}, events, long{most}, limit,
                                        mask, sizeof(uint64_t)));
}

int track_epoll(int fd) {
  if (fd >= 0 && !this_thread.inside && Descriptors::belong_to_this_process()) {
    enter([&] { Descriptors::add(fd, {.epoll = std::make_shared<EpollSet>(fd)}); });
  }
  return fd;
}

// Not an empty optional: the compiler may compare its unset value, which valgrind reports.
constexpr Duration kForever = Duration::max();

// `kernel` waits on a set for as long as it is given.
template <typename Kernel>
int wait_for_events(int fd, epoll_event* events, int most, Duration timeout, const sigset_t* mask,
                    Kernel kernel) {
  if (!Descriptors::concerns_us(fd)) {
    before_wait_on_unknown_set();
    return kernel(fd, timeout);
  }
  if (is_null(events) || most <= 0 || !TemporaryMask::is_usable(mask)) {
    return kernel(fd, timeout);
  }
  pthread_testcancel();
  const bool is_timed = timeout > Duration::zero() && timeout != kForever;
  const Deadline deadline =
      is_timed ? Clock::now() + timeout : (timeout == kForever ? kNever : Deadline());
  const uint32_t handled = this_thread_signals.handled;
  const auto interrupted = [&] { return this_thread_signals.handled != handled; };
  SetWait wait(fd, std::span(events, most));
  for (bool first = true;; first = false) {
    {
      const TemporaryMask temporary(mask);
      const int result = enter_on_this_stack(
          -ENOMEM, [&] { return interrupted() ? -EINTR : wait.begin(deadline); });
      if (result != kAskKernel) {
        return with_errno(result);
      }
    }
    // A sleep with no link begins too soon after the call to be worth a look at the clock.
    const auto left =
        is_timed && !(first && SetWait::is_unlinked()) ? time_left(deadline) : timeout;
    if (!SetWait::sleeps()) {
      SetWait::abandon();
    }
    const int count = interrupted() ? with_errno(-EINTR) : kernel(wait.descriptor(), left);
    if (!SetWait::sleeps()) {
      return count;
    }
    // Zero events after a wake-up of the library's own are no time-out.
    if (const int kept = wait.end_sleep(count); kept > 0 || count <= 0) {
      return kept > 0 ? kept : count;
    }
    if (left == Duration::zero() && (is_timed || !first)) {
      return 0;
    }
  }
}

template <typename Kernel>
int wait_in_milliseconds(int fd, epoll_event* events, int most, int timeout_ms,
                         const sigset_t* mask, Kernel kernel) {
  using std::chrono::milliseconds;
  const Duration timeout = timeout_ms >= 0 ? milliseconds(timeout_ms) : kForever;
  return wait_for_events(fd, events, most, timeout, mask, [&](int set, Duration left) {
    return kernel(set, left != kForever
                           ? static_cast<int>(std::chrono::ceil<milliseconds>(left).count())
                           : -1);
  });
}

}  // namespace

IBWSD_HOOK int epoll_create(int size) noexcept {
  return track_epoll(real::epoll_create(size));
}

IBWSD_HOOK int epoll_create1(int flags) noexcept {
  return track_epoll(real::epoll_create1(flags));
}

IBWSD_HOOK int epoll_ctl(int set, int operation, int fd, epoll_event* event) noexcept {
  const auto kernel = [&] { return real::epoll_ctl(set, operation, fd, event); };
  if (operation == EPOLL_CTL_ADD && !Descriptors::may_call_directly(fd)) {
    attend_listener(fd);
  }
  if (!Descriptors::concerns_us(fd) ||
      (operation != EPOLL_CTL_DEL && !is_readable(event, sizeof *event))) {
    return kernel();
  }
  const epoll_event wanted = operation != EPOLL_CTL_DEL ? *event : epoll_event{};
  if (const std::optional<int> result = ProvisionalSockets::control(set, operation, fd, wanted)) {
    return with_errno(*result);
  }
  return with_errno(enter(-ENOMEM, [&] {
    const Pin file = Descriptors::pin(fd);
    const Pin epoll = Descriptors::pin(set);
    if (file && file->socket && epoll && epoll->epoll) {
      return epoll->epoll->interest.control(operation, fd, *file, wanted);
    }
    if (kernel() != 0) {
      return -errno;
    }
    if (file && file->epoll && operation == EPOLL_CTL_ADD) {
      file->epoll->exposure.expose();
      if (epoll && epoll->epoll) {
        epoll->epoll->exposure.add_inner_set(file->epoll);
      }
    }
    // The set came from elsewhere, and its waits cannot be followed.
    return_to_kernel(file, "an epoll set that came from elsewhere");
    return 0;
  }));
}

IBWSD_HOOK int epoll_pwait(int fd, epoll_event* events, int most, int timeout_ms,
                           const sigset_t* mask) {
  return wait_in_milliseconds(fd, events, most, timeout_ms, mask, [&](int set, int left_ms) {
    return real::epoll_pwait(set, events, most, left_ms, mask);
  });
}

IBWSD_HOOK int epoll_wait(int fd, epoll_event* events, int most, int timeout_ms) {
  return wait_in_milliseconds(fd, events, most, timeout_ms, nullptr, [&](int set, int left_ms) {
    return real::epoll_wait(set, events, most, left_ms);
  });
}

IBWSD_HOOK int epoll_pwait2(int fd, epoll_event* events, int most, const timespec* limit,
                            const sigset_t* mask) {
  if (!Descriptors::concerns_us(fd)) {
    before_wait_on_unknown_set();
    return kernel_pwait2(fd, events, most, limit, mask);
  }
  if (limit != nullptr && !(is_readable(limit, sizeof *limit) && is_valid(*limit))) {
    return kernel_pwait2(fd, events, most, limit, mask);
  }
  const Duration timeout = limit != nullptr ? to_duration(*limit) : kForever;
  return wait_for_events(fd, events, most, timeout, mask, [&](int set, Duration left) {
    const timespec span = to_timespec(left);
    return kernel_pwait2(set, events, most, left != kForever ? &span : nullptr, mask);
  });
}

}  // namespace ibwsd
