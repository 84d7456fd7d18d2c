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

// A thread's wait on a set, whose sleep in the kernel ends even if the thread is cancelled there.
class SetWait {
 public:
  explicit SetWait(std::span<epoll_event> events) : events_(events) {}
  SetWait(const SetWait&) = delete;
  ~SetWait() {
    if (sleeps()) {
      events_ = {};
      end_sleep(0);
    }
  }

  // Only inside the library. As EpollSet::wait().
  int begin(const std::shared_ptr<EpollSet>& set, Deadline deadline) {
    const int result = set->begin_plain_sleep(sleep_)
                           ? static_cast<int>(kAskKernel)
                           : on_own_stack([&] { return set->wait(events_, deadline, sleep_); });
    set_ = sleeps() ? set : nullptr;
    return result;
  }
  bool sleeps() const { return sleep_.begun; }
  bool is_plain() const { return sleeps() && !sleep_.sleeper; }
  int end_sleep(int count) {
    return enter_on_this_stack(
        0, [&] { return std::exchange(set_, nullptr)->end_sleep(sleep_, events_, count); });
  }

 private:
  std::span<epoll_event> events_;
  std::shared_ptr<EpollSet> set_;
  EpollSet::KernelSleep sleep_;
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
  bool first = true;
  for (const uint32_t handled = this_thread_signals.handled;;) {
    SetWait wait(std::span(events, most));
    const auto interrupted = [&] { return this_thread_signals.handled != handled; };
    {
      const TemporaryMask temporary(mask);
      const auto result = enter_on_this_stack(std::optional(-ENOMEM), [&]() -> std::optional<int> {
        const Pin file = Descriptors::pin(fd);
        if (!file || !file->epoll) {
          return std::nullopt;
        }
        return interrupted() ? -EINTR : wait.begin(file->epoll, deadline);
      });
      if (result && *result != kAskKernel) {
        return with_errno(*result);
      }
    }
    const bool is_prompt = std::exchange(first, false) && wait.is_plain();
    const auto left =
        timeout > Duration::zero() && !is_prompt ? std::optional(time_left(deadline)) : timeout;
    const int count = interrupted() ? with_errno(-EINTR) : kernel(left);
    if (!wait.sleeps()) {
      return count;
    }
    // Zero events after a wake-up of the library's own are no time-out.
    if (const int kept = wait.end_sleep(count); kept > 0 || count <= 0) {
      return kept > 0 ? kept : count;
    }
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
  if (operation == EPOLL_CTL_ADD && !Descriptors::may_pass_through(fd)) {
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
