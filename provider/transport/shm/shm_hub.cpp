#include "provider/transport/shm/shm_hub.hpp"

#include <bit>

#include "provider/support/cancellation.hpp"
#include "provider/support/exposed_socket.hpp"
#include "provider/support/poll_now.hpp"

namespace ibwsd {

Status ShmHub::open(EventLoop& loop) {
  wake_sockets_ = PrivateFd(epoll_create1(EPOLL_CLOEXEC));
  return wake_sockets_ ? start_events(loop) : system_error("epoll_create1", errno);
}

Result<std::shared_ptr<ShmChannel>> ShmHub::add(SharedMemory memory, int side,
                                                PrivateFd wake_socket) {
  const std::shared_ptr<ShmChannel> channel(
      new ShmChannel(std::move(memory), side, std::move(wake_socket), events_taken_),
      [this](ShmChannel* unused) {
        locked([&] { forget(*unused); });
        delete unused;
      });
  const Guard guard(mutex_);
  epoll_event event{.events = EPOLLIN, .data = {.ptr = channel.get()}};
  if (epoll_ctl(wake_sockets_.get(), EPOLL_CTL_ADD, channel->wake_socket(), &event) != 0) {
    return system_error("watching a peer's wake socket", errno);
  }
  poll_from_now_on(*channel);
  arm_and_drain();
  return channel;
}

void ShmHub::forget(ShmChannel& channel) {
  epoll_ctl(wake_sockets_.get(), EPOLL_CTL_DEL, channel.wake_socket(), nullptr);
  std::erase(polled_, &channel);
}

void ShmHub::poll_from_now_on(ShmChannel& channel) {
  constexpr size_t kMostPolled = 64;
  if (std::find(polled_.begin(), polled_.end(), &channel) != polled_.end()) {
    return;
  }
  channel.show_sleepers(asleep_, true);
  if (polled_.size() < kMostPolled) {
    polled_.push_back(&channel);
    return;
  }
  ShmChannel* evicted = std::exchange(polled_[evictions_++ % kMostPolled], &channel);
  evicted->show_sleepers(asleep_, false);
  evicted->arm(Armed::kForAll);
  evicted->drain();
}

void ShmHub::take_batch() {
  constexpr uint32_t kBatch = 64;
  for (ShmChannel* channel : polled_) {
    channel->take(kBatch);
  }
}

void ShmHub::arm_and_drain() {
  const Armed level = wanted();
  for (ShmChannel* channel : polled_) {
    channel->arm(level);
    channel->drain();
  }
}

void ShmHub::on_event() {
  const NoCancellation no_cancellation;
  std::array<epoll_event, 32> ready;
  const int count = epoll_wait(wake_sockets_.get(), ready.data(), ready.size(), 0);
  for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
    read_wake_socket(*static_cast<ShmChannel*>(event.data.ptr));
  }
  arm_and_drain();
}

void ShmHub::read_wake_socket(ShmChannel& channel) {
  channel.read_wake_socket() ? poll_from_now_on(channel) : forget(channel);
}

void ShmHub::stop_reading(ShmChannel& channel) {
  const DeferredWake wake;
  const Guard guard(mutex_);
  drop_new_messages(channel.wake_socket(), true);
  while (!channel.peer_gone() && has_input(channel.wake_socket())) {
    read_wake_socket(channel);
  }
  arm_and_drain();
}

// A wake-up may have been dropped.
void ShmHub::resume_reading(ShmChannel& channel) {
  const DeferredWake wake;
  const Guard guard(mutex_);
  drop_new_messages(channel.wake_socket(), false);
  if (!channel.peer_gone()) {
    poll_from_now_on(channel);
    arm_and_drain();
  }
}

// A sleeper that is left on the socket needs its bit again, which the last wake-up has cleared.
void ShmHub::count_sleeper(WakeMask socket, int change) {
  if (socket != kWakeService) {
    int& count = sleepers_by_socket_[std::countr_zero(socket)];
    count = std::max(count + change, 0);
    asleep_ = count > 0 ? asleep_ | socket : asleep_ & ~socket;
    for (ShmChannel* channel : polled_) {
      channel->show_sleepers(socket, count > 0);
    }
  }
  arm_and_drain();
}

}  // namespace ibwsd
