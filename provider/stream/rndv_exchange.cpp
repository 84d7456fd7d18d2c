#include "provider/stream/rndv_exchange.hpp"

#include "provider/stream/stream.hpp"

namespace ibwsd {

bool RndvExchange::send(std::span<const std::byte> bytes, Transfer& transfer) {
  stream_.push();
  const bool offered = stream_.carries_records() && stream_.sender_.rndv_send(bytes, transfer);
  if (offered) {
    stream_.congested_ = true;
    stream_.on_written();
  }
  return offered;
}

// The peer may have read some of a rendezvous, so without a copy the stream cannot go on.
bool RndvExchange::cancel_or_abort() {
  const RndvSender::Cancellation outcome = stream_.sender_.cancel_rndv();
  if (outcome == RndvSender::Cancellation::kNoCopy) {
    stream_.abort_for_lack_of_memory();
  }
  return outcome == RndvSender::Cancellation::kDone;
}

void RndvExchange::cancel_send() {
  if (cancel_or_abort()) {
    stream_.link_->send_record(record::RndvCancel{});
    stream_.changes_ |= kWritable;
  }
}

void RndvExchange::send_hint(size_t size) {
  if (stream_.carries_records() && stream_.link_->fetches()) {
    reader_.send_rndv_hint(*stream_.link_, size);
  }
}

bool RndvExchange::receive(std::span<std::byte> into, Transfer& transfer) {
  if (holds_rts() && stream_.carries_records() && stream_.receiver_.at_ring_end() &&
      !stream_.read_shut_ && reader_.rndv_receive(*stream_.link_, into, transfer)) {
    return true;
  }
  decline_rts();
  return false;
}

void RndvExchange::decline_rts() {
  if (holds_rts()) [[unlikely]] {
    reader_.decline(*stream_.link_);
  }
}

void RndvExchange::on_fetched() {
  stream_.changes_ |= kReadable;
  if (!stream_.over() && !stream_.receiver_.at_ring_end()) {
    reader_.reset();
    stream_.violated("bytes, or an end, before the answer to its RNDV_RTS");
  } else if (stream_.over() || !stream_.receiver_.on_rndv_read(reader_.fetching())) {
    reader_.reset();
  } else {
    stream_.closer_.on_peer_goes_on();
    stream_.credit_sent_ = stream_.receiver_.consumed();
    reader_.on_fetched(*stream_.link_);
  }
}

const char* RndvExchange::handle(const record::RndvHint& hint) {
  stream_.sender_.on_rndv_hint(hint.size);
  return nullptr;
}

const char* RndvExchange::handle(const record::RndvRts& rts) {
  if (!stream_.receiver_.on_rts() || !reader_.on_rts(rts)) {
    return "an RNDV_RTS out of turn";
  }
  stream_.closer_.on_peer_goes_on();
  stream_.changes_ |= kReadable;
  return nullptr;
}

const char* RndvExchange::handle(const record::RndvAck& ack) {
  if (!stream_.sender_.on_rndv_ack(ack.size)) {
    return "an RNDV_ACK for bytes that were not offered";
  }
  stream_.on_written();
  stream_.changes_ |= kWritable;
  stream_.pump();
  return nullptr;
}

const char* RndvExchange::handle(const record::RndvCancel& /*cancel*/) {
  decline_rts();
  return nullptr;
}

void RndvExchange::tick() {
  if (holds_rts()) {
    reader_.tick(*stream_.link_);
  }
}

}  // namespace ibwsd
