// Where the loans of loans.hpp meet the rest of the stream.
#include "provider/stream/stream.hpp"

namespace ibwsd {

bool Stream::rndv_send(std::span<const std::byte> bytes, Transfer& transfer) {
  pump();
  const bool lent = carries_records() && sender_.rndv_send(bytes, transfer);
  if (lent) {
    congested_ = true;
    on_written();
  }
  return lent;
}

// The peer may have read some of a loan, so without a copy the stream cannot go on.
bool Stream::cancel_rndv_or_abort() {
  const RndvSender::Cancellation outcome = sender_.cancel_rndv();
  if (outcome == RndvSender::Cancellation::kNoCopy) {
    abort_for_lack_of_memory();
  }
  return outcome == RndvSender::Cancellation::kDone;
}

void Stream::cancel_rndv() {
  if (cancel_rndv_or_abort()) {
    link_->send({.type = Control::Type::kRndvCancel});
    changes_ |= kWritable;
  }
}

void Stream::send_rndv_hint(size_t size) {
  if (carries_records() && link_->fetches()) {
    rndv_.send_rndv_hint(*link_, size);
  }
}

bool Stream::rndv_receive(std::span<std::byte> into, Transfer& transfer) {
  if (holds_rts() && carries_records() && receiver_.at_ring_end() && !read_shut_ &&
      rndv_.rndv_receive(*link_, into, transfer)) {
    return true;
  }
  decline_rts();
  return false;
}

void Stream::decline_rts() {
  if (rndv_.holds_rts()) [[unlikely]] {
    rndv_.decline(*link_);
  }
}

void Stream::on_fetched() {
  changes_ |= kReadable;
  if (reset_ || peer_closed_) {
    rndv_.reset();
  } else if (!receiver_.on_rndv_read(rndv_.fetching())) {
    rndv_.reset();
    violated("bytes, or an end, before the answer to its loan");
  } else {
    peer_farewell_.reset();
    credit_sent_ = receiver_.consumed();
    rndv_.on_fetched(*link_);
  }
}

const char* Stream::on_rndv_record(const Control& record) {
  switch (record.type) {
    case Control::Type::kRndvHint:
      sender_.on_rndv_hint(record.value);
      return nullptr;
    case Control::Type::kRndvRts:
      if (!receiver_.on_rts() || !rndv_.on_rts(record)) {
        return "a loan out of turn";
      }
      peer_farewell_.reset();
      changes_ |= kReadable;
      return nullptr;
    case Control::Type::kRndvAck:
      if (!sender_.on_rndv_ack(record.value)) {
        return "an answer to a loan that was not made";
      }
      on_written();
      changes_ |= kWritable;
      pump();
      return nullptr;
    default:
      decline_rts();
      return nullptr;
  }
}

}  // namespace ibwsd
