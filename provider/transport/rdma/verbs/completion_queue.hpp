#pragma once

#include <array>
#include <unordered_map>

#include "provider/runtime/event_source.hpp"
#include "provider/stats/table.hpp"
#include "provider/transport/rdma/verbs/memory_pool.hpp"

namespace ibwsd {

class RdmaLink;

// Delivers one device's completions to its links, which all share its receive queue.
class CompletionQueue final : public EventSource {
 public:
  // The largest record, and so the size of each receive buffer.
  static constexpr size_t kMessageSize = 64;

  CompletionQueue(const Seat& seat, const Device& device) : EventSource(seat), device_(device) {}
  // The watch must go before its descriptor.
  ~CompletionQueue() override { stop_events(); }
  Status open(EventLoop& loop, MemoryPool& memory);

  ibv_cq* cq() const { return cq_.get(); }
  ibv_srq* srq() const { return srq_.get(); }

  Status add(uint32_t qp_number, RdmaLink& link);
  void remove(uint32_t qp_number);

  // Takes all that is there.
  void drain();
  // The receive queue is running dry because the program does not call in.
  void on_receive_queue_low();

  void take_batch() override;
  void arm_and_drain() override;
  void on_event() override;
  int event_fd() const override { return channel_->fd; }

 private:
  static constexpr size_t kBatch = 16;
  static constexpr size_t kReceives = 1024;
  static constexpr size_t kRepostBatch = 32;

  [[gnu::always_inline]] inline size_t take_completions();
  bool serve_spinning_read(const ibv_wc& completion);
  [[gnu::noinline]] void deliver(std::span<const ibv_wc> batch);
  RdmaLink* find(uint32_t qp_number) {
    return last_found_.first == qp_number ? last_found_.second : look_up(qp_number);
  }
  [[gnu::noinline]] RdmaLink* look_up(uint32_t qp_number);
  [[gnu::noinline]] void repost();
  void ask_for_low_event();

  const Device& device_;
  std::unique_ptr<Block> buffers_;
  RdmaHandle<ibv_comp_channel, &RdmaApi::ibv_destroy_comp_channel> channel_;
  AdoptedFd descriptor_;
  RdmaHandle<ibv_cq, &RdmaApi::ibv_destroy_cq> cq_;
  RdmaHandle<ibv_srq, &RdmaApi::ibv_destroy_srq> srq_;
  Armed armed_ = Armed::kNo;
  stats::Slot stats_;
  std::unordered_map<uint32_t, RdmaLink*> links_;
  std::pair<uint32_t, RdmaLink*> last_found_{};
  std::array<ibv_wc, kBatch> batch_{};
  std::vector<uint16_t> spent_;  // Receive buffers that wait to be posted again.
};

}  // namespace ibwsd
