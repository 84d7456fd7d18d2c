#pragma once

#include <array>
#include <deque>
#include <span>
#include <unordered_map>

#include "provider/runtime/event_source.hpp"
#include "provider/stats/table.hpp"
#include "provider/transport/rdma/verbs/device.hpp"

namespace ibwsd {

class QueuePair;

// Gives completions to the queue pairs that share it. Its size is fixed, since some drivers cannot
// change it safely.
class CompletionQueue final : public EventSource {
 public:
  CompletionQueue(const Seat& seat, const Device& device) : EventSource(seat), device_(device) {}
  // The watch must go before its descriptor.
  ~CompletionQueue() override { stop_events(); }
  Status open(EventLoop& loop, int size, int vector);

  ibv_cq* cq() const { return cq_.get(); }
  Mutex& mutex() { return mutex_; }

  // These five are for the service thread, without the lock.
  size_t queue_pairs() const { return pairs_.size(); }
  bool has_room() const;
  void add(uint32_t qp_number, QueuePair& pair);
  void remove(uint32_t qp_number);
  // Takes all that is there.
  void drain();

  void take_batch() override;
  void arm_and_drain() override;
  void on_event() override;
  int event_fd() const override { return channel_->fd; }
  uint64_t events_taken() const override { return taken_; }

 private:
  static constexpr size_t kBatch = 16;

  // A send's completion may be ahead of those of messages that the peer had sent before it
  // acknowledged the send. It settles once all that was in the queue with it has been taken.
  struct Unsettled {
    uint32_t qp_number;
    uint64_t request;
    uint64_t settled_at;  // At the latest, as a value of `taken_`.
  };

  [[gnu::always_inline]] inline size_t take_completions();
  void take_all();
  [[gnu::noinline]] void deliver(std::span<const ibv_wc> batch);
  [[gnu::noinline]] void settle(bool drained);
  QueuePair* find(uint32_t qp_number) {
    return last_found_.first == qp_number ? last_found_.second : look_up(qp_number);
  }
  [[gnu::noinline]] QueuePair* look_up(uint32_t qp_number);

  const Device& device_;
  RdmaHandle<ibv_comp_channel, &RdmaApi::ibv_destroy_comp_channel> channel_;
  AdoptedFd descriptor_;
  RdmaHandle<ibv_cq, &RdmaApi::ibv_destroy_cq> cq_;
  std::optional<PinnedMemory::Charge> entries_;
  Armed armed_ = Armed::kNo;
  stats::Slot stats_;
  std::unordered_map<uint32_t, QueuePair*> pairs_;
  std::pair<uint32_t, QueuePair*> last_found_{};
  std::array<ibv_wc, kBatch> batch_{};
  uint64_t taken_ = 0;
  std::deque<Unsettled> unsettled_;
};

}  // namespace ibwsd
