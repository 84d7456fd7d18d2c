#include "provider/support/linger_limit.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>

#include "provider/support/clock.hpp"

namespace ibwsd {
namespace {

// By this signal glibc has every thread repeat a setuid. It lets no program block or catch it, and
// its handler does nothing for one that comes from a timer.
constexpr int kSetxidSignal = __SIGRTMIN + 1;

// libc's sigaction refuses the signal. The kernel's structure begins with the handler.
bool has_setxid_handler() {
  std::array<sighandler_t, 4> action{};
  return syscall(SYS_rt_sigaction, kSetxidSignal, nullptr, action.data(), sizeof(uint64_t)) == 0 &&
         action[0] != SIG_DFL && action[0] != SIG_IGN;
}

[[gnu::tls_model("initial-exec")]] constinit thread_local const LingerTimer* threads_timer =
    nullptr;

}  // namespace

LingerTimer::LingerTimer() {
  const int saved_errno = errno;
  sigevent event{.sigev_signo = kSetxidSignal, .sigev_notify = SIGEV_THREAD_ID};
  event._sigev_un._tid = gettid();
  if (timer_t timer{}; has_setxid_handler() && timer_create(CLOCK_MONOTONIC, &event, &timer) == 0) {
    timer_ = timer;
  }
  threads_timer = this;
  errno = saved_errno;
}

LingerTimer::~LingerTimer() {
  threads_timer = nullptr;
  if (timer_) {
    timer_delete(*timer_);
  }
}

bool LingerTimer::serves_this_thread() {
  return threads_timer != nullptr && threads_timer->timer_;
}

void LingerTimer::set(const itimerspec& times) const {
  if (timer_) {
    timer_settime(*timer_, 0, &times, nullptr);
  }
}

LingerLimit::LingerLimit() {
  if (threads_timer == nullptr) {
    own_timer_.emplace();
  }
  // The first signal may come before the call. Frequent ones would starve a traced thread.
  threads_timer->set({.it_interval = to_timespec(std::chrono::milliseconds(50)),
                      .it_value = to_timespec(std::chrono::microseconds(200))});
}

LingerLimit::~LingerLimit() {
  if (!own_timer_) {
    threads_timer->set({});
  }
}

}  // namespace ibwsd
