#include "preload/epoll_sleepers.hpp"

#include "preload/real.hpp"
#include "provider/support/event_fd.hpp"

namespace ibwsd {

int EpollSleepers::control(int operation, int fd, uint32_t events, uint32_t tag) const {
  epoll_event event{.events = events, .data = {.u64 = kTagMark | tag}};
  return real::epoll_ctl(set_.load(), operation, fd, &event);
}

void EpollSleepers::wake_one() {
  if (!waiters_.empty()) {
    waiters_.back()->wake();
    waiters_.pop_back();
  } else if (any_linked() && (this_thread.woken_by_peer & wake_socket_.mask()) == 0) {
    signal();
  }
}

void EpollSleepers::wake_all_waiters() {
  while (!waiters_.empty()) {
    wake_one();
  }
}

std::optional<int> EpollSleepers::event_fd() {
  if (!event_fd_) {
    if (PrivateFd made = make_event_fd();
        control(EPOLL_CTL_ADD, made.get(), EPOLLIN, kEventFdTag) == 0) {
      event_fd_ = std::move(made);
    }
  }
  return event_fd_ ? std::optional(event_fd_.get()) : std::nullopt;
}

void EpollSleepers::signal() {
  if (event_fd() && !std::exchange(signalled_, true)) {
    signal_event_fd(event_fd_.get());
  }
}

void EpollSleepers::clear_signal() {
  if (std::exchange(signalled_, false)) {
    clear_event_fd(event_fd_.get());
  }
}

// An edge wakes just one thread. But another process that shares the set could take it.
WakeMask EpollSleepers::open_wake_socket(bool shared) {
  WakeSocket socket = wake_socket_ ? WakeSocket() : WakeSocket::acquire();
  if (socket && event_fd() &&
      control(EPOLL_CTL_ADD, socket.fd(), EPOLLIN | (shared ? 0U : uint32_t{EPOLLET}), kWakeTag) ==
          0) {
    wake_socket_ = std::move(socket);
    wake_all_waiters();
  }
  return wake_socket_.mask();
}

bool EpollSleepers::drain_wake_socket() {
  const int socket = wake_socket_.fd();
  const bool was_readable = socket >= 0 && wake_socket_.drain();
  if (socket >= 0 && wake_socket_.fd() < 0) [[unlikely]] {
    control(EPOLL_CTL_DEL, socket);
  }
  return was_readable;
}

void EpollSleepers::close_wake_socket() {
  if (wake_socket_) {
    control(EPOLL_CTL_DEL, wake_socket_.fd());
    wake_socket_ = {};
  }
}

void EpollSleepers::close() {
  close_wake_socket();
  event_fd_ = {};
}

void EpollSleepers::after_fork(bool in_child) {
  if (in_child) {
    waiters_.clear();
    linked_ = unlinked_ = 0;
    wake_socket_.forget();
    signalled_ = false;
    event_fd_ = {};
  } else if (wake_socket_.fd() >= 0) {
    // The child could not drain it, and would see it as ready for as long as no thread waits here.
    if (!any_follows_links()) {
      wake_socket_.drain();
    }
    control(EPOLL_CTL_MOD, wake_socket_.fd(), EPOLLIN, kWakeTag);
  }
}

}  // namespace ibwsd
