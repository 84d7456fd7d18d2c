#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/epoll_set.hpp"
#include "preload/listeners.hpp"

IBWSD_NEXT(epoll_create)
IBWSD_NEXT(epoll_create1)
IBWSD_NEXT(epoll_pwait2)
IBWSD_NEXT(epoll_wait)

namespace ibwsd {
namespace {

int track_epoll(int fd) {
  if (fd >= 0 && !this_thread.inside && Descriptors::belong_to_this_process()) {
    enter([&] { Descriptors::add(fd, {.epoll = std::make_shared<EpollSet>(fd)}); });
  }
  return fd;
}

// A thread's wait in the kernel's set, which ends even if the thread is cancelled there.
class KernelWait {
 public:
  KernelWait() = default;
  KernelWait(const KernelWait&) = delete;
  ~KernelWait() {
    if (set_) {
      end({});
    }
  }

  bool begin(const std::shared_ptr<EpollSet>& set) {
    set_ = set->begin_kernel_wait() ? set : nullptr;
    return began();
  }
  bool began() const { return set_ != nullptr; }
  int end(std::span<epoll_event> events) {
    return enter(0, [&] { return std::exchange(set_, nullptr)->end_kernel_wait(events); });
  }

 private:
  std::shared_ptr<EpollSet> set_;
};

// `kernel` waits in the kernel for as long as it is given; no time at all means for ever.
template <typename Kernel>
int wait_for_events(int fd, epoll_event* events, int most, std::optional<Duration> timeout,
                    const sigset_t* mask, Kernel kernel) {
  if (!Descriptors::concerns_us(fd) || is_null(events) || most <= 0 ||
      !TemporaryMask::is_usable(mask)) {
    return kernel(timeout);
  }
  pthread_testcancel();
  Deadline deadline = timeout ? Deadline() : kNever;
  if (timeout > Duration::zero()) {
    deadline = Clock::now() + *timeout;
  }
  for (;;) {
    KernelWait in_kernel;
    const auto wait_here = [&](const TemporaryMask& temporary) {
      return enter(std::optional(-ENOMEM), [&]() -> std::optional<int> {
        const Pin file = Descriptors::pin(fd);
        if (!file || !file->epoll) {
          return std::nullopt;
        }
        if (in_kernel.begin(file->epoll)) {
          Services::take_turn();
          return std::nullopt;
        }
        return temporary.interrupted() ? -EINTR
                                       : file->epoll->wait(std::span(events, most), deadline);
      });
    };
    bool interrupted = false;
    {
      const TemporaryMask temporary(mask);
      const std::optional<int> result = wait_here(temporary);
      if (result && *result != kAskKernel) {
        return with_errno(*result);
      }
      timeout = result && timeout ? std::optional(time_left(deadline)) : timeout;
      interrupted = temporary.interrupted();
    }
    const int count = interrupted ? with_errno(-EINTR) : kernel(timeout);
    if (!in_kernel.began()) {
      return count;
    }
    const int kept = in_kernel.end(std::span(events, std::max(count, 0)));
    if (count <= 0 || kept > 0) {
      return count <= 0 ? count : kept;
    }
    timeout = timeout ? std::optional(time_left(deadline)) : std::nullopt;
  }
}

template <typename Kernel>
int wait_in_milliseconds(int fd, epoll_event* events, int most, int timeout_ms,
                         const sigset_t* mask, Kernel kernel) {
  using std::chrono::milliseconds;
  const auto timeout =
      timeout_ms >= 0 ? std::optional<Duration>(milliseconds(timeout_ms)) : std::nullopt;
  return wait_for_events(fd, events, most, timeout, mask, [&](std::optional<Duration> left) {
    return kernel(left ? static_cast<int>(std::chrono::ceil<milliseconds>(*left).count()) : -1);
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
  if (operation == EPOLL_CTL_ADD) {
    attend_listener(fd);
  }
  if (!Descriptors::concerns_us(fd) ||
      (operation != EPOLL_CTL_DEL && !is_readable(event, sizeof *event))) {
    return kernel();
  }
  return with_errno(enter(-ENOMEM, [&] {
    const Pin file = Descriptors::pin(fd);
    const Pin epoll = Descriptors::pin(set);
    if (file && file->connection && epoll && epoll->epoll) {
      return epoll->epoll->control(operation, fd, *file,
                                   operation != EPOLL_CTL_DEL ? *event : epoll_event{});
    }
    if (kernel() != 0) {
      return -errno;
    }
    if (file && file->epoll && operation == EPOLL_CTL_ADD) {
      file->epoll->expose();
    }
    // The set came from elsewhere, and its waits cannot be followed.
    return_to_kernel(file);
    return 0;
  }));
}

IBWSD_HOOK int epoll_pwait(int fd, epoll_event* events, int most, int timeout_ms,
                           const sigset_t* mask) {
  return wait_in_milliseconds(fd, events, most, timeout_ms, mask, [&](int left_ms) {
    return real::epoll_pwait(fd, events, most, left_ms, mask);
  });
}

IBWSD_HOOK int epoll_wait(int fd, epoll_event* events, int most, int timeout_ms) {
  return wait_in_milliseconds(fd, events, most, timeout_ms, nullptr, [&](int left_ms) {
    return real::epoll_wait(fd, events, most, left_ms);
  });
}

IBWSD_HOOK int epoll_pwait2(int fd, epoll_event* events, int most, const timespec* limit,
                            const sigset_t* mask) {
  if (!Descriptors::concerns_us(fd) ||
      (limit != nullptr && !(is_readable(limit, sizeof *limit) && is_valid(*limit)))) {
    return real::epoll_pwait2(fd, events, most, limit, mask);
  }
  const auto timeout = limit != nullptr ? std::optional(to_duration(*limit)) : std::nullopt;
  return wait_for_events(fd, events, most, timeout, mask, [&](std::optional<Duration> left) {
    const timespec span = to_timespec(left.value_or(Duration::zero()));
    return real::epoll_pwait2(fd, events, most, left ? &span : nullptr, mask);
  });
}

}  // namespace ibwsd
