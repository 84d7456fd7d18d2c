#include "provider/transport/rdma/verbs/completion_queue.hpp"

#include <numeric>

#include "provider/support/settings.hpp"
#include "provider/support/thread_state.hpp"
#include "provider/transport/rdma/verbs/rdma_link.hpp"

namespace ibwsd {
namespace {

// Only `wr_id` and `qp_num` are valid in a failed completion, so the first marks the receives.
constexpr uint64_t kReceiveBit = uint64_t{1} << 63;

}  // namespace

Status CompletionQueue::open(EventLoop& loop, MemoryPool& memory) {
  auto buffers = IBWSD_TRY(memory.allocate_local(kReceives * kMessageSize));
  buffers_ = std::move(buffers);
  channel_.reset(rdma.ibv_create_comp_channel(device_.context()));
  if (!channel_) {
    return system_error("ibv_create_comp_channel", errno);
  }
  descriptor_.adopt(channel_->fd);
  cq_.reset(rdma.ibv_create_cq(device_.context(), 2 * kReceives - 1, nullptr, channel_.get(), 0));
  if (!cq_) {
    return system_error("ibv_create_cq", errno);
  }
  ibv_srq_init_attr wanted{.attr = {.max_wr = kReceives, .max_sge = 1}};
  srq_.reset(rdma.ibv_create_srq(device_.protection_domain(), &wanted));
  if (!srq_) {
    return system_error("ibv_create_srq", errno);
  }
  stats_.acquire();
  spent_.resize(kReceives);
  std::iota(spent_.begin(), spent_.end(), uint16_t{0});
  repost();
  ask_for_low_event();
  return start_events(loop);
}

// A failing queue pair completes every send that it holds, so each needs room for a full queue.
Status CompletionQueue::add(uint32_t qp_number, RdmaLink& link) {
  const Guard guard(mutex_);
  const auto needed = static_cast<int>(kReceives + (links_.size() + 1) * kSendQueueDepth);
  if (needed > cq_->cqe) {
    const int larger = std::max(needed, std::min(2 * cq_->cqe + 1, device_.limits().max_cqe));
    if (const int failure = rdma.ibv_resize_cq(cq(), larger)) {
      return system_error("enlarging the completion queue", failure);
    }
  }
  links_[qp_number] = &link;
  last_found_ = {};
  return {};
}

void CompletionQueue::remove(uint32_t qp_number) {
  const Guard guard(mutex_);
  links_.erase(qp_number);
  last_found_ = {};
}

RdmaLink* CompletionQueue::look_up(uint32_t qp_number) {
  const auto found = links_.find(qp_number);
  last_found_ = {qp_number, found != links_.end() ? found->second : nullptr};
  return last_found_.second;
}

size_t CompletionQueue::take_completions() {
  const int count = ibv_poll_cq(cq(), kBatch, batch_.data());
  if (count > 0) {
    if (count > 1 || !serve_spinning_read(batch_[0])) {
      deliver(std::span(batch_).first(count));
    }
    stats_.add(stats::kCompletions, count);
  }
  // Preferably while nothing waits for this thread.
  if (spent_.size() >= (count == 0 ? kRepostBatch : 4 * kRepostBatch)) [[unlikely]] {
    repost();
  }
  return std::max(count, 0);
}

void CompletionQueue::take_batch() {
  take_completions();
}

inline bool CompletionQueue::serve_spinning_read(const ibv_wc& completion) {
  RdmaLink* link = this_thread.spinning_read != nullptr ? find(completion.qp_num) : nullptr;
  if (link == nullptr || !link->serve_spinning_read(completion)) {
    return false;
  }
  spent_.push_back(static_cast<uint16_t>(completion.wr_id));
  return true;
}

void CompletionQueue::deliver(std::span<const ibv_wc> batch) {
  for (size_t i = 0; i < batch.size();) {
    const uint32_t qp_number = batch[i].qp_num;
    RdmaLink* link = find(qp_number);
    const RdmaLink::Delivery delivery(link);
    for (; i < batch.size() && batch[i].qp_num == qp_number; ++i) {
      const ibv_wc& completion = batch[i];
      if ((completion.wr_id & kReceiveBit) == 0) {
        delivery.sent(completion);
        continue;
      }
      const auto buffer = static_cast<uint16_t>(completion.wr_id);
      delivery.received(completion, buffers_->bytes.subspan(buffer * kMessageSize, kMessageSize));
      spent_.push_back(buffer);
    }
  }
}

void CompletionQueue::repost() {
  while (!spent_.empty()) {
    std::array<ibv_sge, kRepostBatch> pieces;
    std::array<ibv_recv_wr, kRepostBatch> requests;
    const size_t count = std::min(spent_.size(), kRepostBatch);
    for (size_t i = 0; i < count; ++i) {
      const uint16_t buffer = spent_[spent_.size() - 1 - i];
      pieces[i] = {reinterpret_cast<uintptr_t>(&buffers_->bytes[buffer * kMessageSize]),
                   kMessageSize, buffers_->key};
      requests[i] = {kReceiveBit | buffer, i + 1 < count ? &requests[i + 1] : nullptr, &pieces[i],
                     1};
    }
    ibv_recv_wr* refused = nullptr;
    if (ibv_post_srq_recv(srq(), requests.data(), &refused) != 0) {
      spent_.resize(spent_.size() - (refused - requests.data()));
      return;
    }
    spent_.resize(spent_.size() - count);
  }
}

void CompletionQueue::drain() {
  const Guard guard(mutex_);
  arm_and_drain();
}

void CompletionQueue::arm_and_drain() {
  if (const Armed level = wanted(); armed_ < level) {
    ibv_req_notify_cq(cq(), level == Armed::kForUrgent ? 1 : 0);
    armed_ = level;
  }
  // Whatever was there before the arming fits in the queue; what comes later raises an event.
  for (int taken = 0; taken <= cq_->cqe && take_completions() == kBatch; taken += kBatch) {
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

void CompletionQueue::on_receive_queue_low() {
  drain();
  ask_for_low_event();
  // The queue may have run dry before the request, and then no event would follow.
  drain();
}

void CompletionQueue::ask_for_low_event() {
  ibv_srq_attr change{.srq_limit = kReceives / 4};
  rdma.ibv_modify_srq(srq(), &change, IBV_SRQ_LIMIT);
}

}  // namespace ibwsd
