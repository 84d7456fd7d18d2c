#include "provider/socket/services.hpp"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "provider/runtime/progress.hpp"
#include "provider/socket/admission.hpp"
#include "provider/socket/socket.hpp"
#include "provider/stats/table.hpp"
#include "provider/support/cpu_quota.hpp"

namespace ibwsd {

Status Services::start() {
  flush_timer_ = PrivateFd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!flush_timer_) {
    return system_error("timerfd_create", errno);
  }
  auto watch = IBWSD_TRY(EventLoop::Watch::start(loop_, flush_timer_.get(), EPOLLIN | EPOLLET,
                                                 [this] { flush_all(); }));
  flush_watch_ = std::move(watch);
  return {};
}

void Services::enlist(Ref socket) {
  const Guard guard(mutex_);
  intercepted_.insert(std::move(socket));
  if (!switch_watch_) {
    watch_switch();
  }
}

// The other sockets have no link to leave, and see the switch when they are next used. A new watch
// fires once, so a change that came just before it is not missed.
void Services::watch_switch() {
  const auto follow = [this] {
    for (const Ref& socket : intercepted()) {
      const SocketUpdate update(*socket);
      socket->offload.follow_switch();
    }
  };
  switch_watch_ =
      EventLoop::Watch::start(loop_, stats::open_switch_events(), EPOLLIN | EPOLLET, follow)
          .value_or(nullptr);
}

void Services::delist(const Ref& socket) {
  const Guard guard(mutex_);
  intercepted_.erase(socket);
  // The caller holds the connection's lock, so the last reference must not go here.
  loop_.post([socket] {});
}

std::vector<Services::Ref> Services::intercepted() {
  const Guard guard(mutex_);
  return {intercepted_.begin(), intercepted_.end()};
}

void Services::tick_soon(Ref socket) {
  const Guard guard(mutex_);
  to_tick_.push_back(std::move(socket));
  if (to_tick_.size() == 1) {
    loop_.post_after(Stream::kTick, [this] { tick_all(); });
  }
}

void Services::tick_all() {
  Progress::poll();
  Lock lock(mutex_);
  const std::vector<Ref> due = std::exchange(to_tick_, {});
  lock.unlock();
  for (const Ref& socket : due) {
    socket->driver.tick();
  }
  Progress::arm_and_drain();
}

void Services::rest_later(std::weak_ptr<Socket> socket) {
  const Guard guard(mutex_);
  // Short connections would otherwise keep their memory here until the period ends.
  if (to_rest_.size() == to_rest_.capacity()) {
    std::erase_if(to_rest_, [](const auto& listed) { return listed.expired(); });
    to_rest_.reserve(2 * to_rest_.size());
  }
  to_rest_.push_back(std::move(socket));
  if (!std::exchange(rest_due_, true)) {
    loop_.post_after(Stream::kRestPeriod, [this] { rest_all(); });
  }
}

void Services::rest_all() {
  SpinLimiter::refresh();
  Progress::poll();
  Lock lock(mutex_);
  if (shrink_throttle_.goes_on(intercepted_.size())) {
    loop_.post_after(Stream::kRestPeriod, [this] { rest_all(); });
    return;
  }
  const auto due = std::exchange(to_rest_, {});
  const size_t links = intercepted_.size();
  rest_due_ = false;
  lock.unlock();
  for (const auto& listed : due) {
    if (const Ref socket = listed.lock()) {
      socket->driver.rest();
    }
  }
  trials_.on_period(links);
}

void Services::look_for_unhooked_waits(std::weak_ptr<Socket> socket) {
  if (ignored_.insert(std::move(socket)).second) {
    ignored_pause_ = Stream::kRestPeriod;
    ignored_timer_.set({}, [this] { look_at_ignored(); });
  }
}

void Services::look_at_ignored() {
  constexpr int kRarity = 100;
  constexpr Duration kLongestPause = std::chrono::minutes(1);
  if (unhooked_waits_.refresh(kRarity)) {
    std::erase_if(ignored_, [&](const auto& listed) {
      const Ref socket = listed.lock();
      return !socket || !end_unhooked_waits(*socket, unhooked_waits_);
    });
  }
  if (!ignored_.empty()) {
    ignored_timer_.set(ignored_pause_, [this] { look_at_ignored(); });
    ignored_pause_ = std::min(2 * ignored_pause_, kLongestPause);
  }
}

void Services::search_for_holders(std::weak_ptr<Socket> socket, uint64_t mark) {
  const Guard guard(mutex_);
  if (to_search_.empty()) {
    loop_.post_after(time_left(next_search_), [this] { search_all(); });
  }
  to_search_.insert_or_assign(std::move(socket), mark);
}

void Services::search_all() {
  constexpr int kRarity = 100;
  constexpr Duration kShortestPause = std::chrono::milliseconds(100);
  Lock lock(mutex_);
  const auto due = std::exchange(to_search_, {});
  next_search_ = Clock::now() + kShortestPause;
  lock.unlock();
  ProcessStart since{UINT64_MAX};
  for (const auto& [socket, mark] : due) {
    since = std::min(since, Strangers::start_in(mark));
  }
  const Duration cpu_before = cpu_time_of_thread();
  const HolderSearch search(since);
  lock.lock();
  next_search_ =
      Clock::now() + std::max(kShortestPause, kRarity * (cpu_time_of_thread() - cpu_before));
  lock.unlock();
  for (const auto& [listed, mark] : due) {
    if (const Ref socket = listed.lock()) {
      socket->strangers.on_search(mark, search);
    }
  }
}

void Services::flush_soon(Socket& socket, Deadline now) {
  constexpr Duration kLongestHold = std::chrono::microseconds(200);
  const Guard guard(mutex_);
  if (std::none_of(to_flush_.begin(), to_flush_.end(),
                   [&](const Ref& listed) { return listed.get() == &socket; })) {
    to_flush_.push_back(socket.shared_from_this());
    gathering_ = this;
  }
  // A lone sender keeps pushing the timer ahead, and so the service thread sleeps through a run of
  // sends.
  if (now >= flush_at_ || (to_flush_.size() == 1 && flush_at_ - now < kLongestHold / 2)) {
    flush_at_ = now + kLongestHold;
    const itimerspec once{.it_value = to_timespec(kLongestHold)};
    timerfd_settime(flush_timer_.get(), 0, &once, nullptr);
  }
}

void Services::flush_all() {
  for (;;) {
    Lock lock(mutex_);
    flush_at_ = {};
    if (to_flush_.empty()) {
      gathering_ = nullptr;
      return;
    }
    const Ref socket = std::move(to_flush_.back());
    to_flush_.pop_back();
    lock.unlock();
    socket->io.flush();
  }
}

void Services::watch_for_requests(int event_fd) {
  const Guard guard(mutex_);
  if (request_watch_) {
    return;
  }
  auto watch = EventLoop::Watch::start(loop_, event_fd, EPOLLIN | EPOLLET, [this] {
    for (const Ref& socket : intercepted()) {
      const SocketUpdate update(*socket);
      socket->ownership.yield_if_wanted();
    }
  });
  if (watch) {
    request_watch_ = std::move(*watch);
  }
}

}  // namespace ibwsd
