#include "provider/transport/shm/shm_link.hpp"

#include <sys/mman.h>
#include "provider/support/log.hpp"
#include "provider/support/page_size.hpp"

namespace ibwsd {

// Each ring is mapped and freed by itself.
static_assert(ShmLink::kFirstRing % kLargestPage == 0);

ShmLink::ShmLink(ShmHub& hub, std::shared_ptr<ShmChannel> channel, uint32_t id, SharedMemory memory,
                 LinkUser& user, std::function<void()> on_end, Claims claims)
    : hub_(hub),
      channel_(std::move(channel)),
      id_(id),
      memory_(std::make_shared<SharedMemory>(std::move(memory))),
      own_(memory_->as<std::array<Side, 2>>()[channel_->side()]),
      peer_(memory_->as<std::array<Side, 2>>()[1 - channel_->side()]),
      user_(user),
      on_end_(std::move(on_end)),
      claims_(std::move(claims)) {
  hub_.locked([&] { channel_->add(id_, *this); });
}

ShmLink::~ShmLink() {
  own_.stopped = 1;
  hub_.locked([&] {
    channel_->remove(id_);
    channel_->tell_closed(id_);
  });
}

// BUFFERS, or word that the peer has ended the link, may have come before this end had it. If the
// peer is changing that record now, it is about to post the new one.
void ShmLink::deliver_to(Stream* stream) {
  stream_ = stream;
  if (stream == nullptr) {
    return;
  }
  const auto early = RecordFrame::decode(std::array(peer_.buffers));
  if (early && early->type == RecordFrame::Type::kBuffers) {
    stream->on_record(*early);
  }
  if (peer_.stopped != 0) {
    close();
  }
}

// A peer that posts a record and then finds `stopped` clear knows that this will deliver it.
void ShmLink::stop() {
  {
    const Guard guard(user_mutex_);
    ended_ = true;
  }
  own_.stopped = 1;
  own_.futex.wake();
  const bool peer_gone = hub_.locked([&] {
    channel_->drain();
    channel_->remove(id_);
    return channel_->peer_gone();
  });
  const Guard guard(user_mutex_);
  if (const uint64_t tail = peer_.tail; stream_ != nullptr && tail != kUnknown) {
    stream_->on_tail(tail & ((uint64_t{1} << kTailBits) - 1), size_t{1} << (tail >> kTailBits));
    // A peer that had stopped the link went on without it.
    if (peer_gone && peer_.stopped == 0) {
      const uint64_t end = peer_.anchor_end;
      stream_->on_peer_died(end > 0 ? std::optional(end - 1) : std::nullopt, peer_.consumed);
    }
  }
}

struct ShmLink::LargeRing : Block {
  explicit LargeRing(SharedMemory mapped) : memory(std::move(mapped)) { bytes = memory.bytes(); }

  SharedMemory memory;
  RingBudget::Charge charge{memory.bytes().size()};
};

// The two rings of each size lie side by side.
std::unique_ptr<Block> ShmLink::allocate(size_t size, Use use) {
  const bool sends = use == Use::kSending;
  const int writer = sends ? channel_->side() : 1 - channel_->side();
  std::unique_ptr<Block> block;
  if (size == kFirstRing) {
    block = std::make_unique<Block>();
    block->bytes = memory_->bytes().subspan((1 + writer) * size, size);
  } else if (size < kFirstRing || !RingBudget::has_address_space_for(size)) {
    return nullptr;
  } else if (auto mapped = memory_->map_further((2 + writer) * size, size)) {
    block = std::make_unique<LargeRing>(std::move(*mapped));
  } else {
    log(Level::kWarning, Part::kLink, mapped.error().message);
    return nullptr;
  }
  retired_.reserve(sends ? retired_.size() + 2 : 0);
  sends ? ++rings_used_ : ++own_.rings_mapped;
  return block;
}

void ShmLink::retire(std::unique_ptr<Block> block) {
  retired_.push_back(std::move(block));
}

void ShmLink::trim() {
  for (const std::unique_ptr<Block>& block : std::exchange(retired_, {})) {
    madvise(block->bytes.data(), block->bytes.size(), MADV_REMOVE);
  }
  madvise(&memory_->bytes()[(1 + channel_->side()) * kFirstRing], kFirstRing, MADV_REMOVE);
}

bool ShmLink::fill(std::span<std::byte> part, IoCursor& from) {
  while (!part.empty()) {
    const size_t size = std::min(part.size(), from.piece().size());
    if (!guarded([&]() NO_THREAD_SAFETY_ANALYSIS {
          filler_.copy(from.piece().first(size), part.data());
        })) {
      return false;
    }
    from.skip(size);
    part = part.subspan(size);
  }
  return true;
}

void ShmLink::on_accepted(uint64_t offset) {
  accepted_ = offset;
  own_.tail.store(tail_known_ ? offset | ring_bits_ : kUnknown, std::memory_order_release);
}

void ShmLink::on_anchor_length(std::optional<uint64_t> length) {
  own_.anchor_end = length ? *length + 1 : 0;
}

bool ShmLink::post(const ShmEvent& event) {
  if (ended_ || !channel_->post(event)) [[unlikely]] {
    return false;
  }
  if (std::atomic<uint32_t>* futex = peer_.futex.void_tickets()) [[unlikely]] {
    DeferredWake::wake(futex);
  }
  // A record wakes the service thread in any case.
  if (event.kind == ShmEvent::Kind::kData) [[likely]] {
    ++messages_;
    channel_->wake_sleepers(peer_.route);
    if (peer_.wakes_service.load() != 0) [[unlikely]] {
      channel_->wake_service();
    }
  }
  return true;
}

void ShmLink::route_wakes(WakeMask whom) {
  const WakeMask changed = std::exchange(route_, whom) ^ whom;
  if ((changed & kWakeService) != 0) [[unlikely]] {
    own_.wakes_service = (whom & kWakeService) != 0 ? 1 : 0;
  }
  if ((changed & ~kWakeService) != 0) {
    channel_->introduce(whom & ~kWakeService);
    own_.route.store(whom & ~kWakeService, std::memory_order_release);
  }
}

bool ShmLink::write(std::span<const std::byte> bytes, uint32_t /*key*/, RemoteRing /*ring*/,
                    size_t /*position*/, ImmData imm) {
  return waiting_.empty() &&
         post({.link = id_, .size = static_cast<uint32_t>(bytes.size()), .imm = imm.pack()});
}

void ShmLink::send(const RecordFrame& frame) {
  // More than this are answers to a peer that asks and does not listen.
  constexpr size_t kMostWaiting = 64;
  if (waiting_.size() == kMostWaiting) {
    return close();
  }
  waiting_.push_back(frame);
  if (frame.type == RecordFrame::Type::kSwitch) {
    ring_bits_ = bits_for(frame.value);
  } else if (frame.type == RecordFrame::Type::kBuffers) {
    own_.buffers = frame.encode();
  }
  send_waiting();
}

void ShmLink::send_waiting() {
  while (
      !waiting_.empty() &&
      post({.link = id_, .kind = ShmEvent::Kind::kRecord, .record = waiting_.front().encode()})) {
    waiting_.pop_front();
    unheard_ = peer_.stopped != 0;
  }
  // Until it has this one, the peer does not know where the tail belongs in the stream.
  tail_known_ =
      !unheard_ && std::none_of(waiting_.begin(), waiting_.end(), [](const RecordFrame& it) {
        return it.type == RecordFrame::Type::kOpen;
      });
  if (tail_known_) {
    on_accepted(accepted_);
  }
}

void ShmLink::close() {
  if (!std::exchange(ended_, true)) {
    on_end_();
  }
}

void ShmLink::on_event(const ShmEvent& event) {
  const Guard guard(user_mutex_);
  if (stream_ == nullptr) [[unlikely]] {
    return;
  }
  if (event.kind == ShmEvent::Kind::kData) [[likely]] {
    ++messages_;
    const ImmData imm = ImmData::unpack(event.imm);
    if (user_.serve_spinning_read(event.size, imm)) {
      return;
    }
    stream_->on_data(event.size, imm);
    this_thread.woken_by_peer =
        (channel_->woken_by_peer() & route_) | (own_.futex.has_sleepers() ? 0 : kWakeFutex);
  } else if (event.kind == ShmEvent::Kind::kRecord) {
    stream_->on_record(RecordFrame::decode(event.record).value_or(RecordFrame{}));
  } else {
    close();
  }
  user_.after_link_events();
  this_thread.woken_by_peer = 0;
}

void ShmLink::on_room() {
  const Guard guard(user_mutex_);
  send_waiting();
  if (stream_ != nullptr) {
    stream_->on_link_ready();
    user_.after_link_events();
  }
}

void ShmLink::on_peer_gone() {
  const Guard guard(user_mutex_);
  close();
}

}  // namespace ibwsd
