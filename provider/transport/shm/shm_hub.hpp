#pragma once

#include "provider/transport/shm/shm_channel.hpp"

namespace ibwsd {

// All the process's channels. A poll looks only at those that have been busy lately, so that idle
// peers cost nothing; the others wake the service thread for every event.
class ShmHub final : public EventSource {
 public:
  using EventSource::EventSource;

  // These take the lock. The channel leaves the hub when it is destroyed.
  std::shared_ptr<ShmChannel> add(SharedMemory memory, int side,
                                  std::shared_ptr<const PrivateFd> line);
  // The peer has woken the service thread, or may have tried to.
  void on_woken(ShmChannel& channel);
  void on_peer_gone(ShmChannel& channel);
  template <typename Action>
  auto locked(Action action) {
    const Guard guard(mutex_);
    return action();
  }

  void take_batch() override;
  void arm_and_drain() override;
  uint64_t events_taken() const override { return events_taken_; }
  bool wakes_directly() const override { return true; }
  void count_sleeper(WakeMask socket, int change) override;

 private:
  void poll_from_now_on(ShmChannel& channel);

  std::vector<ShmChannel*> polled_;
  size_t evictions_ = 0;
  uint64_t events_taken_ = 0;
  std::array<int, kWakeSockets> sleepers_by_socket_{};
  WakeMask asleep_ = 0;  // The sockets whose count is not 0.
};

}  // namespace ibwsd
