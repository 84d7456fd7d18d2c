#include "provider/stream/ring_exchange.hpp"

#include <bit>

#include "provider/stream/stream.hpp"

namespace ibwsd {
namespace {

bool is_ring_size(uint64_t size) {
  return std::has_single_bit(size) && size >= kSmallestRing && size <= kLargestRing;
}

}  // namespace

const char* RingExchange::handle(const record::Switch& change) {
  Link& link = *stream_.link_;
  Receiver& receiver = stream_.receiver_;
  if (!link.shares_rings()) {
    return receiver.on_switch(change.declined) ? nullptr
                                               : "a switch to a ring that was not offered";
  }
  if (!receiver.on_link() || !is_ring_size(change.size) ||
      change.size < receiver.unread_in_ring()) {
    return "a switch to a ring of an illegal size";
  }
  receiver.follow_to_ring(link, change.size);
  if (receiver.lost_ring()) {
    stream_.reason_ = IBWSD_REASON_NO_RESOURCES;
    stream_.close_link();
  }
  return nullptr;
}

const char* RingExchange::handle(const record::RingOffer& ring) {
  if (!is_ring_size(ring.size)) {
    return "a ring of an illegal size";
  }
  if (stream_.moving() || !stream_.sender_.on_link()) {
    return stream_.mover_.take_first_ring(ring);
  }
  if (!stream_.sender_.switch_ring(ring)) {
    return "a ring that was not asked for";
  }
  stream_.sizer_.on_ring_switched();
  stream_.changes_ |= kWritable;
  stream_.pump();
  return nullptr;
}

const char* RingExchange::handle(const record::WantRoom& want) {
  Link& link = *stream_.link_;
  Receiver& receiver = stream_.receiver_;
  if (!receiver.on_link() || link.shares_rings() || !is_ring_size(want.size)) {
    return "a request for a ring of an illegal size";
  }
  // An urgent request may repeat one that has been granted.
  const bool affordable = want.size <= kLargestRingUnderPressure || !link.under_memory_pressure();
  if (receiver.offering() || want.size == receiver.capacity() ||
      (affordable && receiver.offer_ring(link, want.size, stream_.mover_.secret()))) {
    return nullptr;
  }
  if (want.size < receiver.capacity()) {
    link.send_record(record::RingOffer{.refused = true, .size = want.size});
  } else if (want.urgent) {
    stream_.leave(IBWSD_REASON_NO_RESOURCES, false);
  }
  return nullptr;
}

void RingExchange::tick() {
  const size_t depth = stream_.sender_.depth();
  const bool has_room = stream_.sizer_.tick(*stream_.link_);
  stream_.changes_ |= stream_.sender_.depth() > depth ? kWritable : 0;
  if (!has_room) {
    // The program may rely on that much room, which the kernel would give it.
    stream_.leave(IBWSD_REASON_NO_RESOURCES, false);
  }
}

}  // namespace ibwsd
