#include "provider/transport/rdma/verbs/rdma_link.hpp"

#include "provider/support/log.hpp"

namespace ibwsd {

Result<std::unique_ptr<RdmaLink>> RdmaLink::create(EventLoop& loop,
                                                   std::shared_ptr<Adapter> adapter, LinkUser& user,
                                                   std::weak_ptr<LinkOwner> owner) {
  std::unique_ptr<RdmaLink> link(new RdmaLink(loop, std::move(adapter), user, std::move(owner)));
  IBWSD_TRY(link->create_qp());
  IBWSD_TRY(link->adapter_->completions->add(link->qp_->qp_num, *link));
  return link;
}

// No call tells a device's inline limit, so the sizes are tried in turn. Each step up doubles the
// size of every slot in the send queue.
Status RdmaLink::create_qp() {
  for (const uint32_t inline_size : {216U, 88U, uint32_t{RecordFrame::kSize}}) {
    ibv_qp_init_attr wanted{
        .send_cq = adapter_->completions->cq(),
        .recv_cq = adapter_->completions->cq(),
        .srq = adapter_->completions->srq(),
        .cap = {.max_send_wr = kSendQueueDepth, .max_send_sge = 1, .max_inline_data = inline_size},
        .qp_type = IBV_QPT_RC};
    qp_.reset(rdma.ibv_create_qp(adapter_->device->protection_domain(), &wanted));
    if (qp_) {
      inline_limit_ = std::min<size_t>(wanted.cap.max_inline_data, settings().max_inline);
      return {};
    }
  }
  return system_error("creating a queue pair", errno);
}

RdmaLink::~RdmaLink() {
  drop_qp();
}

void RdmaLink::drop_qp() {
  if (qp_) {
    // Destroying a queue pair discards its completions, and their receive buffers with them.
    adapter_->completions->drain();
    adapter_->completions->remove(qp_->qp_num);
    qp_.reset();
  }
}

void RdmaLink::stop() {
  {
    const Guard guard(user_mutex_);
    ended_ = true;
  }
  adapter_->completions->drain();
  ibv_qp_attr change{.qp_state = IBV_QPS_ERR};
  rdma.ibv_modify_qp(qp(), &change, IBV_QP_STATE);
  adapter_->completions->drain();
}

void RdmaLink::tell(std::span<const std::byte> message, bool may_drop) {
  const Guard guard(user_mutex_);
  constexpr size_t kMostWaiting = 8;
  if (!may_drop || waiting_.size() < kMostWaiting) {
    send_message(message);
  }
}

void RdmaLink::release_records() {
  const Guard guard(user_mutex_);
  post_waiting();
}

void RdmaLink::deliver_to(Stream* stream) {
  stream_ = stream;
  for (const RecordFrame& frame : std::exchange(held_, {})) {
    stream_->on_record(frame);
  }
}

void RdmaLink::add_counters(ibwsd_counters& counters) const {
  counters.sends += posted_;
  counters.inline_sends += inline_sends_;
  counters.signalled_sends += signalled_sends_;
  counters.flushes += flushes_;
}

// A process with a few connections gets rings as roomy as the kernel's first buffers. One with many
// must not spend its locked memory on the idle ones.
size_t RdmaLink::first_ring_size() const {
  return adapter_->memory->pinned() < (2 << 20) ? 64 << 10 : 16 << 10;
}

std::unique_ptr<Block> RdmaLink::allocate(size_t size, Use use) {
  auto block = use == Use::kSending ? adapter_->memory->allocate_local(size)
                                    : adapter_->memory->allocate_for_peer(size);
  if (!block) {
    log(Level::kWarning, Part::kLink, block.error().message);
    return nullptr;
  }
  return std::move(*block);
}

void RdmaLink::retire(std::unique_ptr<Block> block) {
  if (completed_ < posted_) {
    retired_.emplace_back(posted_, std::move(block));
  }
}

bool RdmaLink::has_room() const {
  return posted_ - completed_ < kSendQueueDepth && !ended_;
}

bool RdmaLink::post(ibv_send_wr& request, bool signalled) {
  request.wr_id = posted_ + 1;
  signalled = signalled || request.wr_id - last_signalled_ >= uint64_t(settings().signal_every);
  request.send_flags |= signalled ? IBV_SEND_SIGNALED : 0;
  ibv_send_wr* refused = nullptr;
  if (const int failure = ibv_post_send(qp(), &request, &refused)) [[unlikely]] {
    on_post_failed(failure);
    return false;
  }
  ++posted_;
  last_signalled_ = signalled ? posted_ : last_signalled_;
  signalled_sends_ += signalled ? 1 : 0;
  inline_sends_ += (request.send_flags & IBV_SEND_INLINE) != 0 ? 1 : 0;
  return true;
}

bool RdmaLink::write(std::span<const std::byte> bytes, uint32_t key, RemoteRing ring,
                     size_t position, ImmData imm) {
  if (!has_room() || !waiting_.empty()) [[unlikely]] {
    return false;
  }
  ibv_sge piece{reinterpret_cast<uintptr_t>(bytes.data()), static_cast<uint32_t>(bytes.size()),
                key};
  ibv_send_wr
      request;  // Set field by field: clearing all of it costs more than the rest of a send.
  request.next = nullptr;
  request.sg_list = &piece;
  request.num_sge = bytes.empty() ? 0 : 1;
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  request.send_flags = !bytes.empty() && bytes.size() <= inline_limit_ ? IBV_SEND_INLINE : 0;
  request.send_flags |= imm.solicited ? IBV_SEND_SOLICITED : 0;
  request.imm_data = htobe32(imm.pack());
  request.wr.rdma = {ring.address + position, ring.key};
  flushes_ += imm.quiet ? 1 : 0;
  return post(request, bytes.empty());
}

std::unique_ptr<Block> RdmaLink::pin(std::span<std::byte> bytes, Use use) {
  return fetches() ? adapter_->memory->pin_for_call(bytes, use == Use::kSending) : nullptr;
}

bool RdmaLink::fetch(const Block& into, RemoteRing from) {
  ibv_sge piece{reinterpret_cast<uintptr_t>(into.bytes.data()),
                static_cast<uint32_t>(into.bytes.size()), into.key};
  ibv_send_wr request{.sg_list = &piece,
                      .num_sge = 1,
                      .opcode = IBV_WR_RDMA_READ,
                      .wr = {.rdma = {from.address, from.key}}};
  if (!has_room() || !post(request, true)) {
    return false;
  }
  fetch_ = posted_;
  return true;
}

void RdmaLink::send_message(std::span<const std::byte> bytes) {
  constexpr size_t kMostWaiting = 64;
  if (has_room() && waiting_.empty() && peer_ready_) {
    post_message(bytes);
  } else if (waiting_.size() < kMostWaiting) {
    waiting_.emplace_back(bytes.begin(), bytes.end());
  } else {
    fail("the peer asks for answers that it does not take");
  }
}

void RdmaLink::post_message(std::span<const std::byte> bytes) {
  ibv_sge piece{reinterpret_cast<uintptr_t>(bytes.data()), static_cast<uint32_t>(bytes.size()), 0};
  ibv_send_wr request{.sg_list = &piece,
                      .num_sge = 1,
                      .opcode = IBV_WR_SEND,
                      .send_flags = IBV_SEND_INLINE | IBV_SEND_SOLICITED};
  if (!post(request, true)) {
    // It stays unacknowledged.
    waiting_.emplace_front(bytes.begin(), bytes.end());
  }
}

void RdmaLink::post_waiting() {
  peer_ready_ = true;
  while (!waiting_.empty() && has_room()) {
    const std::vector<std::byte> message = std::move(waiting_.front());
    waiting_.pop_front();
    post_message(message);
  }
}

void RdmaLink::on_post_failed(int error) {
  fail(error_text("posting a send", error));
}

void RdmaLink::on_failed(ibv_wc_status status) {
  fail(rdma.ibv_wc_status_str(status));
}

void RdmaLink::on_sent(uint64_t number) {
  completed_ = number;
  while (!retired_.empty() && retired_.front().first <= completed_) {
    retired_.pop_front();
  }
  post_waiting();
  if (stream_ != nullptr) {
    if (number == fetch_) {
      stream_->on_fetched();
    }
    stream_->on_link_ready();
  }
}

void RdmaLink::on_message(std::span<const std::byte> bytes) {
  if (!std::exchange(heard_, true)) {
    tell_owner(&LinkOwner::on_first_message);
    post_waiting();
  }
  // A peer that moves says no more than this until it is answered.
  constexpr size_t kMostHeld = 2;
  if (!bytes.empty() && bytes[0] >= std::byte{0x80}) {
    tell_owner([message = std::vector(bytes.begin(), bytes.end())](LinkOwner& owner) {
      owner.on_path_layer_message(message);
    });
  } else if (stream_ != nullptr) {
    stream_->on_record(RecordFrame::decode(bytes).value_or(RecordFrame{}));
  } else if (!ended_ && held_.size() < kMostHeld) {
    held_.push_back(RecordFrame::decode(bytes).value_or(RecordFrame{}));
    tell_owner(&LinkOwner::on_records_held);
  }
}

void RdmaLink::close() {
  ended_ = true;
  tell_owner(&LinkOwner::on_close_asked);
}

void RdmaLink::fail(std::string detail) {
  if (!std::exchange(ended_, true)) {
    tell_owner([detail = std::move(detail)](LinkOwner& owner) { owner.on_link_failed(detail); });
  }
}

void RdmaLink::tell_owner(std::function<void(LinkOwner&)> call) {
  loop_.post([owner = owner_, call = std::move(call)] {
    if (const auto held = owner.lock()) {
      call(*held);
    }
  });
}

}  // namespace ibwsd
