#include "provider/transport/shm/shm_hub.hpp"

#include <bit>

namespace ibwsd {

std::shared_ptr<ShmChannel> ShmHub::add(SharedMemory memory, int side,
                                        std::shared_ptr<const PrivateFd> line) {
  std::shared_ptr<ShmChannel> channel(
      new ShmChannel(std::move(memory), side, std::move(line), events_taken_),
      [this](ShmChannel* unused) {
        locked([&] { std::erase(polled_, unused); });
        delete unused;
      });
  on_woken(*channel);
  return channel;
}

void ShmHub::on_woken(ShmChannel& channel) {
  const DeferredWake wake;
  const Guard guard(mutex_);
  poll_from_now_on(channel);
  arm_and_drain();
}

void ShmHub::on_peer_gone(ShmChannel& channel) {
  const DeferredWake wake;
  const Guard guard(mutex_);
  channel.on_peer_gone();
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
