#pragma once

#include "provider/transport/rdma/verbs/adapters.hpp"
#include "provider/transport/rdma/verbs/link_table.hpp"
#include "provider/transport/rdma/verbs/send_queue.hpp"

namespace ibwsd {

// Whoever manages a queue pair. Called on the service thread.
class QueuePairOwner {
 public:
  virtual void on_link_failed(const std::string& detail) = 0;
  // A message that is for no link.
  virtual void on_message(std::span<const std::byte> bytes) = 0;

 protected:
  ~QueuePairOwner() = default;
};

// An RC queue pair that gives each completion to the link that it belongs to. It has a protection
// domain of its own, so that no other peer can use the keys of its memory.
class QueuePair final : public std::enable_shared_from_this<QueuePair>, SendQueue::Observer {
 public:
  // A failing queue pair completes every request that it holds.
  static constexpr int kMostCompletions = SendQueue::kDepth + ReceiveQueue::kDepth;

  // ---- For the service thread, without a socket's lock.
  // `thread` is the number of the program's thread that is likeliest to wait for its links.
  static Result<std::shared_ptr<QueuePair>> create(EventLoop& loop,
                                                   std::shared_ptr<Adapter> adapter,
                                                   std::weak_ptr<QueuePairOwner> owner,
                                                   uint32_t thread);
  ~QueuePair() { drop_qp(); }

  ibv_qp* qp() const { return qp_.get(); }
  Status post_receives();
  // For a queue pair that stands by: what follows the peer's MOVED is kept until resume().
  void stand_by();
  // The streams that move here have their links.
  void resume();
  void drain() { completions_->drain(); }
  // Stops the queue pair and delivers all that had arrived.
  void stop();
  // After stop(). Links may stay with streams that have found no other yet.
  void drop_qp();

  // Runs the task once, when a few dozen messages have come.
  void when_busy(EventLoop::Task task);

  bool in_use(StreamId stream);
  // False while the peer keeps much memory pinned by not answering fences.
  bool takes_streams();
  void add(StreamId stream, RdmaLink& link);
  void remove(RdmaLink& link);
  // For a fence that came before the stream had its link.
  void deliver_fence(const GroupMessage& fence);

  // ---- For any thread.
  EventLoop& loop() { return loop_; }
  SourceMask completion_queue() const { return completions_->bit(); }
  SendQueue& sends() { return sends_; }
  MemoryPool& memory() { return *memory_; }

  // ---- For the completion queue, with its lock.
  // For a lone completion. False if it takes deliver().
  bool serve_spinning_read(const ibv_wc& completion);
  // Gives the number of the last request that has completed, or 0.
  uint64_t deliver(std::span<const ibv_wc> completions);
  void settle(uint64_t number);
  // Call when nothing waits for this thread.
  void on_idle() {
    if (receives_.has_batch()) [[unlikely]] {
      repost();
    }
  }

 private:
  class Delivery;
  enum class Intake { kLive, kStandingBy, kHolding };

  QueuePair(EventLoop& loop, std::shared_ptr<Adapter> adapter,
            std::shared_ptr<CompletionQueue> completions, std::shared_ptr<MemoryPool> memory,
            std::weak_ptr<QueuePairOwner> owner);

  Status create_qp();
  void receive(const ibv_wc& completion, Delivery& delivery);
  [[gnu::noinline]] void on_send(std::span<const std::byte> bytes, Delivery& delivery);
  void on_group_message(const GroupMessage& message, Delivery& delivery);
  void serve_ready_links(Delivery& delivery);
  [[gnu::noinline]] void repost();
  void pass_on(std::span<const std::byte> message);
  void empty_inbox();
  void on_send_failed(std::string detail) override;
  void on_backlog() override;

  EventLoop& loop_;
  std::shared_ptr<Adapter> adapter_;
  const std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<MemoryPool> memory_;
  std::weak_ptr<QueuePairOwner> owner_;
  std::optional<PinnedMemory::Charge> queues_;
  SendQueue sends_{*this};

  // The lock of the completion queue guards these.
  ReceiveQueue receives_;
  LinkTable links_;
  Intake intake_ = Intake::kLive;
  std::vector<ibv_wc> held_;  // Their receives are not posted again, which bounds their number.
  std::vector<LinkMessage> inbox_;  // For the owner.
  EventLoop::Task when_busy_;

  RdmaHandle<ibv_qp, &RdmaApi::ibv_destroy_qp> qp_;
};

}  // namespace ibwsd
