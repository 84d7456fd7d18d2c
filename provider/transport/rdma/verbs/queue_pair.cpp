#include "provider/transport/rdma/verbs/queue_pair.hpp"

#include "provider/transport/rdma/verbs/qp_factory.hpp"
#include "provider/transport/rdma/verbs/rdma_link.hpp"

namespace ibwsd {
namespace {

// Not at once, since a run of refused requests would make a queue for each.
void review_completion_queues(EventLoop& loop, std::weak_ptr<Adapter> adapter) {
  loop.post_after(std::chrono::seconds(1), [weak = std::move(adapter)] {
    if (const auto kept = weak.lock()) {
      kept->completions.release_unused();
    }
  });
}

}  // namespace

// Holds the lock of one link's socket at a time, for a run of its completions.
class QueuePair::Delivery {
 public:
  Delivery() = default;
  Delivery(const Delivery&) = delete;
  ~Delivery() { to(nullptr); }

  RdmaLink* to(RdmaLink* link) NO_THREAD_SAFETY_ANALYSIS {
    if (link != link_) {
      if (link_ != nullptr) {
        link_->end_delivery();
      }
      link_ = link;
      if (link_ != nullptr) {
        link_->begin_delivery();
      }
    }
    return link_;
  }

 private:
  RdmaLink* link_ = nullptr;
};

QueuePair::QueuePair(EventLoop& loop, std::shared_ptr<Adapter> adapter,
                     std::shared_ptr<CompletionQueue> completions,
                     std::shared_ptr<MemoryPool> memory, std::weak_ptr<QueuePairOwner> owner)
    : loop_(loop),
      adapter_(std::move(adapter)),
      completions_(std::move(completions)),
      memory_(std::move(memory)),
      owner_(std::move(owner)) {}

Result<std::shared_ptr<QueuePair>> QueuePair::create(EventLoop& loop,
                                                     std::shared_ptr<Adapter> adapter,
                                                     std::weak_ptr<QueuePairOwner> owner,
                                                     uint32_t thread) {
  const auto completions = IBWSD_TRY(adapter->completions.for_thread(loop, thread));
  if (completions->queue_pairs() == 0) {
    // It stays unused if the rest fails.
    review_completion_queues(loop, adapter);
  }
  auto memory = IBWSD_TRY(MemoryPool::create(loop, adapter->device));
  std::shared_ptr<QueuePair> pair(
      new QueuePair(loop, std::move(adapter), completions, std::move(memory), std::move(owner)));
  IBWSD_TRY(pair->create_qp());
  completions->add(pair->qp_->qp_num, *pair);
  return pair;
}

Status QueuePair::create_qp() {
  const Device& device = *adapter_->device;
  NewQp made = IBWSD_TRY(make_qp(device, memory_->protection_domain(), completions_->cq()));
  qp_ = std::move(made.qp);
  queues_.emplace(device.pinned(), made.pinned_bytes);
  sends_.start(qp(), made.extended, std::min<size_t>(made.inline_limit, settings().max_inline));
  return {};
}

Status QueuePair::post_receives() {
  const Guard guard(completions_->mutex());
  return receives_.open(qp(), *memory_);
}

void QueuePair::stand_by() {
  const Guard guard(completions_->mutex());
  intake_ = Intake::kStandingBy;
}

void QueuePair::resume() {
  const DeferredWake wake;
  const Guard guard(completions_->mutex());
  intake_ = Intake::kLive;
  deliver(std::exchange(held_, {}));
}

void QueuePair::stop() {
  sends_.stop();
  drain();
  ibv_qp_attr change{.qp_state = IBV_QPS_ERR};
  rdma.ibv_modify_qp(qp(), &change, IBV_QP_STATE);
  drain();
  memory_->keep_no_spares();
}

void QueuePair::drop_qp() {
  if (!qp_) {
    return;
  }
  sends_.leave_queue_pair();
  // A number that the device gives to another queue pair must have no completions left.
  drain();
  completions_->remove(qp_->qp_num);
  review_completion_queues(loop_, adapter_);
  qp_.reset();
  queues_.reset();
  sends_.release_blocks();
  const Guard guard(completions_->mutex());
  links_.await_no_fences();
  receives_ = {};
}

void QueuePair::when_busy(EventLoop::Task task) {
  const Guard guard(completions_->mutex());
  when_busy_ = std::move(task);
}

bool QueuePair::in_use(StreamId stream) {
  const Guard guard(completions_->mutex());
  return links_.in_use(stream);
}

bool QueuePair::takes_streams() {
  constexpr size_t kMostAwaitingFences = 2 << 20;
  const Guard guard(completions_->mutex());
  return links_.bytes_awaiting_fences() <= kMostAwaitingFences;
}

void QueuePair::add(StreamId stream, RdmaLink& link) {
  const Guard guard(completions_->mutex());
  links_.add(stream, link);
}

void QueuePair::remove(RdmaLink& link) {
  const Guard guard(completions_->mutex());
  if (std::optional<LinkTable::Rings> rings = link.take_exposed_rings(); rings && qp_) {
    links_.await_fence(link.stream(), std::move(*rings));
  } else {
    links_.remove(link.stream());
  }
}

void QueuePair::deliver_fence(const GroupMessage& fence) NO_THREAD_SAFETY_ANALYSIS {
  const DeferredWake wake;
  const Guard guard(completions_->mutex());
  Delivery delivery;
  if (RdmaLink* link = delivery.to(links_.find(fence.stream))) {
    link->on_fence(fence);
  } else {
    links_.on_fence(fence.stream);
  }
}

bool QueuePair::serve_spinning_read(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM ||
      intake_ != Intake::kLive || receives_.is_overdue()) {
    return false;
  }
  const WriteTag tag = WriteTag::unpack(be32toh(completion.imm_data));
  RdmaLink* link = links_.in_slot(tag.slot);
  if (link == nullptr || !link->serve_spinning_read(completion.byte_len, tag)) {
    return false;
  }
  receives_.release();
  return true;
}

uint64_t QueuePair::deliver(std::span<const ibv_wc> completions) {
  uint64_t completed = 0;
  {
    Delivery delivery;
    for (const ibv_wc& completion : completions) {
      if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
        if (!sends_.stopped()) {
          sends_.stop();
          on_send_failed(rdma.ibv_wc_status_str(completion.status));
        }
      } else if ((completion.wr_id & ReceiveQueue::kReceiveBit) == 0) {
        completed = completion.wr_id;
      } else if (intake_ == Intake::kHolding) [[unlikely]] {
        held_.push_back(completion);
      } else {
        receive(completion, delivery);
        receives_.release();
      }
    }
  }
  if (completed != 0) {
    sends_.on_completed(completed);
  }
  if (receives_.is_overdue()) [[unlikely]] {
    repost();
  }
  return completed;
}

void QueuePair::receive(const ibv_wc& completion, Delivery& delivery) NO_THREAD_SAFETY_ANALYSIS {
  if (completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM) [[unlikely]] {
    return on_send(receives_.message(completion), delivery);
  }
  const WriteTag tag = WriteTag::unpack(be32toh(completion.imm_data));
  if (tag.slot == WriteTag::kReceivesSlot) [[unlikely]] {
    sends_.on_peer_receives(tag.credit);
    serve_ready_links(delivery);
  } else if (RdmaLink* link = delivery.to(links_.in_slot(tag.slot))) [[likely]] {
    link->on_write(completion.byte_len, tag);
  }
}

void QueuePair::on_send(std::span<const std::byte> bytes,
                        Delivery& delivery) NO_THREAD_SAFETY_ANALYSIS {
  if (const auto record = StreamRecord::decode(bytes)) {
    if (RdmaLink* link = delivery.to(links_.find(record->stream))) {
      link->on_record(record->frame);
    } else if (record->frame.type == RecordFrame::Type::kMove) {
      // This end's stream has ended with the last queue pair.
      sends_.tell(GroupMessage{GroupMessage::Type::kFence, record->stream}.encode(), false);
    }
  } else if (const auto message = GroupMessage::decode(bytes)) {
    on_group_message(*message, delivery);
  } else {
    pass_on(bytes);
  }
}

void QueuePair::on_group_message(const GroupMessage& message,
                                 Delivery& delivery) NO_THREAD_SAFETY_ANALYSIS {
  using Type = GroupMessage::Type;
  const bool for_link = message.type == Type::kCredit || message.is_fence();
  if (RdmaLink* link = delivery.to(for_link ? links_.find(message.stream) : nullptr)) {
    message.type == Type::kCredit ? link->on_credit(ImmData::unpack(message.value))
                                  : link->on_fence(message);
  } else if (!for_link || (message.is_fence() && !links_.on_fence(message.stream))) {
    if (message.type == Type::kMoved && intake_ == Intake::kStandingBy) {
      intake_ = Intake::kHolding;
    }
    pass_on(message.encode());
  }
}

void QueuePair::settle(uint64_t number) {
  sends_.on_settled(number);
  Delivery delivery;
  serve_ready_links(delivery);
}

void QueuePair::serve_ready_links(Delivery& delivery) NO_THREAD_SAFETY_ANALYSIS {
  while (const std::optional<StreamId> stream = sends_.next_ready()) {
    if (RdmaLink* link = delivery.to(links_.find(*stream))) {
      link->on_ready();
    }
  }
}

void QueuePair::repost() {
  if (!sends_.stopped()) {
    receives_.repost();
    sends_.on_own_receives(receives_.reposted());
  }
  if (when_busy_) {
    loop_.post(std::exchange(when_busy_, nullptr));
  }
}

void QueuePair::pass_on(std::span<const std::byte> message) {
  // A JOIN and a fence for each slot.
  constexpr size_t kMostUnread = 2 * kSlots;
  if (inbox_.size() == kMostUnread) {
    sends_.stop();
    return on_send_failed("the peer floods it with messages");
  }
  inbox_.emplace_back(message);
  if (inbox_.size() == 1) {
    loop_.post([weak = weak_from_this()] {
      if (const auto self = weak.lock()) {
        self->empty_inbox();
      }
    });
  }
}

void QueuePair::empty_inbox() {
  Lock lock(completions_->mutex());
  const std::vector<LinkMessage> messages = std::exchange(inbox_, {});
  lock.unlock();
  if (const auto owner = owner_.lock()) {
    for (const LinkMessage& message : messages) {
      owner->on_message(message.bytes());
    }
  }
}

void QueuePair::on_send_failed(std::string detail) {
  loop_.post([weak = owner_, detail = std::move(detail)] {
    if (const auto owner = weak.lock()) {
      owner->on_link_failed(detail);
    }
  });
}

void QueuePair::on_backlog() {
  loop_.post([weak = weak_from_this()] {
    if (const auto self = weak.lock()) {
      self->sends_.watch_backlog();
      self->drain();
    }
  });
}

}  // namespace ibwsd
