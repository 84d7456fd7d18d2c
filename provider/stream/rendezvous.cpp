#include "provider/stream/rendezvous.hpp"

#include <utility>

namespace ibwsd {

bool PinnedCall::begin(Link& link, std::span<std::byte> bytes, Link::Use use, Transfer& transfer) {
  block_ = link.pin(bytes, use);
  transfer_ = block_ ? &transfer : nullptr;
  return block_ != nullptr;
}

void PinnedCall::end(size_t count) {
  block_.reset();
  if (transfer_ != nullptr) {
    *std::exchange(transfer_, nullptr) = {count, true};
  }
}

bool RndvSender::rndv_send(Link& link, std::span<const std::byte> bytes, Transfer& transfer) {
  const std::span offered(const_cast<std::byte*>(bytes.data()), std::min(bytes.size(), hint_));
  if (busy_ || offered.empty() || !call_.begin(link, offered, Link::Use::kSending, transfer)) {
    return false;
  }
  busy_ = true;
  unanswered_ = offered.size();
  link.send_record(record::RndvRts{.key = call_.block().key,
                                   .address = reinterpret_cast<uintptr_t>(offered.data()),
                                   .size = offered.size()});
  return true;
}

RndvSender::Cancellation RndvSender::cancel_rndv() {
  if (!call_) {
    return Cancellation::kNoCallWaits;
  }
  if (!cancelled_bytes_.try_push(call_.block().bytes)) {
    return Cancellation::kNoCopy;
  }
  call_.end(cancelled_bytes_.size());
  return Cancellation::kDone;
}

bool RndvSender::on_answer(uint64_t taken) {
  if (taken > unanswered_) {
    return false;
  }
  unanswered_ = 0;
  hint_ = taken > 0 ? hint_ : 0;
  drop_cancelled_bytes(call_ ? 0 : taken);
  call_.end(taken);
  return true;
}

void RndvSender::drop_cancelled_bytes(size_t size) {
  cancelled_bytes_.drop(size);
  busy_ = awaits_answer() || !cancelled_bytes_.empty();
}

void RndvSender::cancel() {
  call_.end(0);
  hint_ = unanswered_ = 0;
  drop_cancelled_bytes(cancelled_bytes_.size());
}

void RndvReceiver::send_rndv_hint(Link& link, size_t size) {
  size = std::min(size, kLargestRndv);
  if (reads_to_pass_ > 0) {
    --reads_to_pass_;
  } else if (size > shown_ && !rts_) {
    shown_ = size;
    link.send_record(record::RndvHint{.size = size});
  }
}

bool RndvReceiver::on_rts(const record::RndvRts& rts) {
  if (rts_ || rts.size == 0) {
    return false;
  }
  rts_ = rts;
  ticks_held_ = 0;
  return true;
}

bool RndvReceiver::rndv_receive(Link& link, std::span<std::byte> into, Transfer& transfer) {
  into = into.first(std::min<size_t>({into.size(), rts_->size, kLargestRndv}));
  if (into.empty() || !call_.begin(link, into, Link::Use::kReceiving, transfer)) {
    return false;
  }
  fetch_posted_ = link.fetch(call_.block(), {rts_->address, rts_->key});
  if (!fetch_posted_) {
    call_.end(0);
  }
  return fetch_posted_;
}

void RndvReceiver::give_up() {
  if (call_) {
    shown_ = 0;
    call_.end(0);
  }
}

void RndvReceiver::on_fetched(Link& link) {
  backoff_ /= 2;
  answer(link, fetching());
}

void RndvReceiver::decline(Link& link) {
  constexpr int kMostToPass = 4096;
  if (holds_rts()) {
    shown_ = 0;
    reads_to_pass_ = backoff_ = std::min(4 * backoff_ + 4, kMostToPass);
    answer(link, 0);
  }
}

void RndvReceiver::tick(Link& link) {
  constexpr int kLongestHold = 2;
  if (holds_rts() && ++ticks_held_ == kLongestHold) {
    decline(link);
  }
}

void RndvReceiver::answer(Link& link, size_t taken) {
  rts_.reset();
  fetch_posted_ = false;
  link.send_record(record::RndvAck{.size = taken});
  call_.end(taken);
}

void RndvReceiver::reset() {
  rts_.reset();
  fetch_posted_ = false;
  shown_ = 0;
  call_.end(0);
}

}  // namespace ibwsd
