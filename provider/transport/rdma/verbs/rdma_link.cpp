#include "provider/transport/rdma/verbs/rdma_link.hpp"

#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

// A stream lets go of its ring when its link ends, which may be before the peer's last write.
struct SharedRing : Block {
  explicit SharedRing(std::shared_ptr<Block> block) : Block(*block), memory(std::move(block)) {}
  std::shared_ptr<Block> memory;
};

}  // namespace

RdmaLink::RdmaLink(std::shared_ptr<QueuePair> pair, StreamId stream, LinkUser& user,
                   std::weak_ptr<LinkOwner> owner)
    : pair_(std::move(pair)), account_(stream), user_(user), owner_(std::move(owner)) {
  sends_.open();
  pair_->add(stream, *this);
}

RdmaLink::~RdmaLink() {
  pair_->remove(*this);
  sends_.close(account_);
}

void RdmaLink::greet(const GroupMessage& message) {
  const Guard guard(user_mutex_);
  if (fence_.is_open()) {
    sends_.send(account_, message.encode());
  }
}

void RdmaLink::deliver_to(Stream* stream) {
  stream_ = stream;
  for (const RecordFrame& frame : std::exchange(held_, {})) {
    stream_->on_record(frame);
  }
}

void RdmaLink::add_counters(ibwsd_counters& counters) const {
  const ibwsd_counters own = sends_.counters(account_);
  counters.sends += own.sends;
  counters.inline_sends += own.inline_sends;
  counters.signalled_sends += own.signalled_sends;
  counters.flushes += flushes_;
}

// A process with a few connections gets rings as roomy as the kernel's first buffers. One with many
// must not spend its locked memory on those that send little.
size_t RdmaLink::first_ring_size() const {
  const PinnedMemory& pinned = pair_->memory().device().pinned();
  if (pinned.used() < (1 << 20)) {
    return pinned.can_spare(2 * kRoomyRing) ? kRoomyRing : kSmallestRing;
  }
  return pinned.used() < (2 << 20) ? 16 << 10 : kSmallestRing;
}

std::unique_ptr<Block> RdmaLink::allocate(size_t size, Use use) {
  using Access = MemoryPool::Access;
  auto block =
      pair_->memory().allocate(size, use == Use::kSending ? Access::kSending : Access::kPeer);
  if (!block) {
    log(Level::kWarning, Part::kLink, block.error().message);
    return nullptr;
  }
  if (use == Use::kSending) {
    return std::move(*block);
  }
  auto ring = std::make_unique<SharedRing>(std::move(*block));
  std::erase_if(offered_, [](const auto& offered) { return offered.expired(); });
  offered_.push_back(ring->memory);
  return ring;
}

bool RdmaLink::write(std::span<const std::byte> bytes, uint32_t key, RemoteRing ring,
                     size_t position, ImmData imm) {
  if (!fence_.is_open()) [[unlikely]] {
    return false;
  }
  uint32_t credit = (imm.credit - own_credit_) & ImmData::kCreditMask;
  if (credit > WriteTag::kMostCredit) [[unlikely]] {
    if (bytes.empty()) {
      return send_credit(imm);
    }
    if (!send_credit(ImmData::of(imm.credit))) {
      return false;
    }
    credit = 0;
  }
  if (!sends_.write(account_, {bytes,
                               key,
                               {ring.address + position, ring.key},
                               {slot_of(stream()), imm.quiet, credit},
                               imm.solicited})) [[unlikely]] {
    return false;
  }
  own_credit_ = imm.credit;
  flushes_ += imm.quiet ? 1 : 0;
  ++sent_;
  count(bytes.size());
  return true;
}

bool RdmaLink::send_credit(ImmData imm) {
  if (!sends_.send_credit(account_, imm)) {
    return false;
  }
  own_credit_ = imm.credit;
  flushes_ += imm.quiet ? 1 : 0;
  ++sent_;
  return true;
}

std::unique_ptr<Block> RdmaLink::pin(std::span<std::byte> bytes, Use use) {
  return fetches() ? pair_->memory().pin_for_call(bytes, use == Use::kSending) : nullptr;
}

bool RdmaLink::fetch(const Block& into, RemoteRing from) {
  if (!fence_.is_open() || !sends_.read(account_, into, from)) {
    return false;
  }
  fetch_ = account_.last();
  return true;
}

void RdmaLink::send(const RecordFrame& frame) {
  ++sent_;
  const auto record = StreamRecord{frame, stream()}.encode();
  // A reader that saw the RNDV_RTS without this would use a dead key, and break the queue pair.
  const bool is_urgent = frame.type == RecordFrame::Type::kRndvCancel;
  if (fence_.is_open() && !(is_urgent && sends_.send_at_once(account_, record)) &&
      !sends_.send(account_, record)) {
    log(Level::kWarning, Part::kLink, "the peer asks for answers that it does not take");
    close();
  }
}

// The peer's adapter also acknowledges what comes after the peer's fence, which its stream ignores.
bool RdmaLink::acknowledged() const {
  if (!fence_.is_open() && sent_ != sent_before_fence_) {
    return false;
  }
  return peer_has_fenced() ? delivered_
                           : !account_.backed_up() && account_.last() <= sends_.settled();
}

void RdmaLink::on_record(const RecordFrame& frame) {
  // A server says no more than this before its client has begun the proof.
  constexpr size_t kMostHeld = 4;
  if (peer_has_fenced()) {
    return;
  }
  if (stream_ != nullptr) {
    ++received_;
    stream_->on_record(frame);
  } else if (fence_.is_open() && held_.size() < kMostHeld) {
    ++received_;
    held_.push_back(frame);
  }
}

void RdmaLink::on_ready() {
  if (fence_.state() == LinkFence::State::kSent && fence_is_posted() &&
      account_.fence() <= sends_.settled()) {
    fence_.on_acknowledged();
    tell_owner();
  }
  if (stream_ != nullptr) {
    if (fetch_ != 0 && fetch_ <= sends_.settled()) {
      fetch_ = 0;
      stream_->rndv().on_fetched();
    }
    stream_->on_link_ready();
  }
}

// ---- Ending.

LinkFence RdmaLink::fence() const {
  const Guard guard(user_mutex_);
  return fence_;
}

void RdmaLink::send_fence() {
  using Type = GroupMessage::Type;
  sent_before_fence_ = sent_;
  const Type type = fence_.purpose() == LinkFence::Purpose::kEnd ? Type::kFence : Type::kTransfer;
  sends_.send_fence(account_, {type, stream(), static_cast<uint32_t>(received_)});
}

void RdmaLink::close(LinkFence::Purpose purpose) {
  if (fence_.purpose() >= purpose) {
    return;
  }
  if (fence_.close(purpose)) {
    for (const std::weak_ptr<Block>& offered : offered_) {
      exposed_.push_back(offered.lock());
    }
    send_fence();
  }
  tell_owner();
}

void RdmaLink::begin_transfer() {
  const Guard guard(user_mutex_);
  close(LinkFence::Purpose::kTransfer);
}

// Without a ring the peer can send only records, and those name the stream in full. So its fence
// need not be awaited.
void RdmaLink::cancel() {
  const Guard guard(user_mutex_);
  if (fence_.on_peer_fence(LinkFence::Purpose::kEnd)) {
    send_fence();
  }
}

void RdmaLink::on_fence(const GroupMessage& fence) {
  using enum LinkFence::Purpose;
  if (peer_has_fenced()) {
    return;
  }
  const bool was_acknowledged = !account_.backed_up() && account_.last() <= sends_.settled();
  if (fence_.on_peer_fence(fence.type == GroupMessage::Type::kFence ? kEnd : kTransfer)) {
    send_fence();
  }
  delivered_ = was_acknowledged || fence.value == static_cast<uint32_t>(sent_before_fence_);
  fetch_ = 0;
  exposed_.clear();
  tell_owner();
}

std::optional<LinkTable::Rings> RdmaLink::take_exposed_rings() {
  const Guard guard(user_mutex_);
  const bool awaits_peer = !fence_.is_open() && !peer_has_fenced();
  return awaits_peer ? std::optional(std::move(exposed_)) : std::nullopt;
}

void RdmaLink::tell_owner() {
  pair_->loop().post([weak = owner_] {
    if (const auto owner = weak.lock()) {
      owner->on_link_ending();
    }
  });
}

}  // namespace ibwsd
