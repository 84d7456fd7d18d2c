#pragma once

#include "provider/transport/shm/shm_channel.hpp"

namespace ibwsd {

// All the process's channels. A poll looks only at those that have been busy lately, so that idle
// peers cost nothing; the others wake the service thread for every event.
class ShmHub final : public EventSource {
 public:
  using EventSource::EventSource;
  ~ShmHub() override { stop_events(); }
  Status open(EventLoop& loop);

  // These take the lock. The channel leaves the hub when it is destroyed.
  Result<std::shared_ptr<ShmChannel>> add(SharedMemory memory, int side, PrivateFd wake_socket);
  // For ShmPeer::stop_reading() and resume_reading().
  void stop_reading(ShmChannel& channel);
  void resume_reading(ShmChannel& channel);
  template <typename Action>
  auto locked(Action action) {
    const Guard guard(mutex_);
    return action();
  }

  void take_batch() override;
  void arm_and_drain() override;
  void on_event() override;
  int event_fd() const override { return wake_sockets_.get(); }
  uint64_t events_taken() const override { return events_taken_; }
  bool wakes_directly() const override { return true; }
  void count_sleeper(WakeMask socket, int change) override;

 private:
  void poll_from_now_on(ShmChannel& channel);
  void read_wake_socket(ShmChannel& channel);
  void forget(ShmChannel& channel);

  PrivateFd wake_sockets_;
  std::vector<ShmChannel*> polled_;
  size_t evictions_ = 0;
  uint64_t events_taken_ = 0;
  std::array<int, kWakeSockets> sleepers_by_socket_{};
  WakeMask asleep_ = 0;  // The sockets whose count is not 0.
};

}  // namespace ibwsd
