#include "provider/transport/rdma/verbs/completion_queue.hpp"

#include "provider/support/thread_state.hpp"
#include "provider/transport/rdma/verbs/queue_pair.hpp"

namespace ibwsd {

Status CompletionQueue::open(EventLoop& loop, int size, int vector) {
  channel_.reset(rdma.ibv_create_comp_channel(device_.context()));
  if (!channel_) {
    return system_error("ibv_create_comp_channel", errno);
  }
  descriptor_.adopt(channel_->fd);
  cq_.reset(rdma.ibv_create_cq(device_.context(), size, nullptr, channel_.get(), vector));
  if (!cq_) {
    return system_error("ibv_create_cq", errno);
  }
  // Some drivers have entries of half this size, but twice as many.
  constexpr size_t kEntrySize = 64;
  entries_.emplace(device_.pinned(), std::bit_ceil(static_cast<size_t>(size) + 1) * kEntrySize);
  stats_.acquire();
  return start_events(loop);
}

bool CompletionQueue::has_room() const {
  return std::ssize(pairs_) < cq_->cqe / QueuePair::kMostCompletions;
}

void CompletionQueue::add(uint32_t qp_number, QueuePair& pair) {
  const Guard guard(mutex_);
  pairs_[qp_number] = &pair;
  last_found_ = {};
}

void CompletionQueue::remove(uint32_t qp_number) {
  const Guard guard(mutex_);
  pairs_.erase(qp_number);
  std::erase_if(unsettled_, [&](const Unsettled& send) { return send.qp_number == qp_number; });
  last_found_ = {};
}

QueuePair* CompletionQueue::look_up(uint32_t qp_number) {
  const auto found = pairs_.find(qp_number);
  last_found_ = {qp_number, found != pairs_.end() ? found->second : nullptr};
  return last_found_.second;
}

size_t CompletionQueue::take_completions() {
  const size_t count = std::max(ibv_poll_cq(cq(), kBatch, batch_.data()), 0);
  if (count > 0) {
    taken_ += count;
    QueuePair* lone =
        count == 1 && this_thread.spinning_read != nullptr ? find(batch_[0].qp_num) : nullptr;
    if (lone == nullptr || !lone->serve_spinning_read(batch_[0])) {
      deliver(std::span(batch_).first(count));
    }
    stats_.add(stats::kCompletions, count);
  } else if (last_found_.second != nullptr) {
    last_found_.second->on_idle();
  }
  if (!unsettled_.empty()) [[unlikely]] {
    settle(count < kBatch);
  }
  return count;
}

void CompletionQueue::take_batch() {
  take_completions();
}

void CompletionQueue::deliver(std::span<const ibv_wc> batch) {
  while (!batch.empty()) {
    const uint32_t qp_number = batch.front().qp_num;
    const auto of_another = [&](const ibv_wc& next) { return next.qp_num != qp_number; };
    const size_t run = std::find_if(batch.begin(), batch.end(), of_another) - batch.begin();
    QueuePair* pair = find(qp_number);
    if (const uint64_t request = pair != nullptr ? pair->deliver(batch.first(run)) : 0) {
      unsettled_.push_back({qp_number, request, taken_ + cq_->cqe});
    }
    batch = batch.subspan(run);
  }
}

void CompletionQueue::settle(bool drained) {
  while (!unsettled_.empty() && (drained || unsettled_.front().settled_at <= taken_)) {
    find(unsettled_.front().qp_number)->settle(unsettled_.front().request);
    unsettled_.pop_front();
  }
}

void CompletionQueue::drain() {
  const DeferredWake wake;
  const Guard guard(mutex_);
  arm_and_drain();
}

// Whatever is there now fits in the queue, and settles after as much again.
void CompletionQueue::take_all() {
  for (int taken = 0; taken <= 2 * cq_->cqe && take_completions() == kBatch; taken += kBatch) {
  }
}

// mlx5 interrupts at once if a queue holds completions when it is armed. Others never report those,
// so the queue is emptied both before and after.
void CompletionQueue::arm_and_drain() {
  take_all();
  if (const Armed level = wanted(); armed_ < level) {
    ibv_req_notify_cq(cq(), level == Armed::kForUrgent ? 1 : 0);
    armed_ = level;
    take_all();
  }
}

void CompletionQueue::on_event() {
  ibv_cq* which = nullptr;
  void* unused = nullptr;
  if (rdma.ibv_get_cq_event(channel_.get(), &which, &unused) != 0) {
    return;
  }
  rdma.ibv_ack_cq_events(which, 1);
  stats_.add(stats::kInterrupts, 1);
  armed_ = Armed::kNo;
  arm_and_drain();
}

}  // namespace ibwsd
