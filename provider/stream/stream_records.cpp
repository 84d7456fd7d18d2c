// The records that a stream sends on its link, and what it does with the peer's records and data.
#include <bit>

#include "provider/stream/stream.hpp"

namespace ibwsd {
namespace {

using Type = Control::Type;

bool is_ring_size(uint64_t size) {
  return std::has_single_bit(size) && size >= kSmallestRing && size <= kLargestRing;
}

bool is_ending(Type type) {
  return type == Type::kFinish || type == Type::kClose || type == Type::kFarewell;
}

}  // namespace

void Stream::pump_records() {
  // Bytes that were not posted by then are dropped, and an ending would name an offset past them.
  if (peer_closed_) {
    finish_.due = farewell_.due = close_.due = false;
  }
  if (sender_.unposted() > 0 || sender_.rndv_pending()) {
    return;
  }
  if (finish_.take_turn()) {
    link_->send({.type = Type::kFinish, .offset = sender_.written()});
  }
  if (farewell_.take_turn()) {
    send_ending(Type::kFarewell, closed_abortively_ || has_unread());
  }
  if (close_.take_turn()) {
    send_ending(Type::kClose, closed_abortively_);
  }
  if (leave_.take_turn()) {
    replay_skips_unread_ = !refill_ && receiver_.reserve_leftover();
    link_->send({.type = Type::kLeave,
                 .flag = !sender_.confirmed(),
                 .key = reason_ == IBWSD_REASON_NO_RESOURCES ? 1U : 0U,
                 .offset = sender_.anchor_length(),
                 .value = replay_skips_unread_ ? receiver_.received() : receiver_.consumed()});
  }
  if (leaving() && peer_left_ && link_->acknowledged()) {
    close_link();
  }
}

void Stream::send_ending(Type type, bool reset) {
  quiet_due_ = false;
  link_->send({.type = type,
               .flag = reset,
               .key = type == Type::kFarewell ? static_cast<uint32_t>(farewell_kind_) : 0,
               .offset = sender_.written(),
               .value = receiver_.consumed()});
}

void Stream::on_data(size_t size, ImmData imm) {
  if (reset_ || peer_closed_) [[unlikely]] {
    return;
  }
  const bool was_writable = sender_.writable();
  if (!sender_.take_credit(imm.credit)) [[unlikely]] {
    violated("credit for bytes that were never sent");
    return;
  }
  changes_ |= sender_.writable() && !was_writable ? kWritable : 0;
  if (sender_.rndv_pending()) [[unlikely]] {
    pump();
  }
  if (size > 0 && read_shut_ && sender_.finished() && !closed_ && sender_.on_link()) [[unlikely]] {
    refuse_data();
    return;
  }
  if (!receiver_.on_data(size, imm.quiet)) [[unlikely]] {
    violated("data that the ring has no room for");
    return;
  }
  if (size > 0) {
    changes_ |= kReadable;
    peer_farewell_.reset();
  }
}

void Stream::on_tail(uint64_t offset) {
  if (offset > receiver_.received()) {
    on_data(offset - receiver_.received(), ImmData::of(sender_.consumed()));
  }
  // A peer that lives may add to its ring before it notices the link's end.
  receiver_.set_quiet(false);
}

void Stream::on_peer_died(std::optional<uint64_t> anchor_length) {
  receiver_.set_quiet(true);
  if (anchor_length) {
    last_holder_died_ = true;
    receiver_.on_last_holder_died(*anchor_length);
  }
}

// The link may end before the record has left, so the anchor says it too.
void Stream::refuse_data() {
  send_ending(Type::kClose, true);
  abort(ECONNRESET, IBWSD_REASON_CLOSING);
}

void Stream::on_control(const Control& control) {
  if (reset_ || peer_closed_) {
    return;
  }
  if (const char* violation = handle(control)) {
    violated(violation);
  }
}

// A peer that has not proved itself may be anybody, and must not be able to hurt the connection.
// Nor has a link that never carried data put any at risk.
void Stream::violated(const char* what) {
  if (link_closing_) {
    return;
  }
  violation_ = what;
  if (receiver_.on_link()) {
    abort(ECONNRESET, IBWSD_REASON_LINK_FAILED);
  } else {
    reason_ = IBWSD_REASON_PROOF_FAILED;
    proof_.reset();
    close_link();
  }
}

const char* Stream::handle(const Control& control) {
  if (move_ == Move::kStranded) {
    // The adapter has acknowledged it, so the peer may never repeat an ending on the anchor.
    if (!is_ending(control.type)) {
      return nullptr;
    }
  } else if (moving() && control.type != Type::kMove && control.type != Type::kRing) {
    return "another record in the place of a move";
  }
  switch (control.type) {
    case Type::kPropose:
      if (proof_ && !proof_->on_propose(control)) {
        return "a proposal out of turn";
      }
      return nullptr;
    case Type::kExpecting:
      if (proof_ && !proof_->on_expecting(control)) {
        return "an answer to no proposal";
      }
      changes_ |= kWritable;
      drain_anchor();
      return nullptr;
    case Type::kRing:
      return on_ring(control);
    case Type::kOpen:
      // A replay that overtook this record has had its only event.
      if (!receiver_.on_open(control) || receiver_.replay_began()) {
        close_link();
      } else {
        link_->send({.type = Type::kOpened});
      }
      return nullptr;
    case Type::kOpened:
      on_opened(control);
      return nullptr;
    case Type::kMove:
      return on_move(control);
    case Type::kIdle:
      on_data(0, ImmData::of(control.offset));
      return nullptr;
    case Type::kProbe:
      if (receiver_.on_link() && !link_->backed_up()) {
        credit_sent_ = receiver_.consumed();
        link_->send({.type = Type::kIdle, .offset = credit_sent_});
      }
      return nullptr;
    case Type::kWantRoom:
      return on_want_room(control);
    case Type::kSwitch:
      return receiver_.on_switch(control.flag) ? nullptr
                                               : "a switch to a ring that was not offered";
    case Type::kFinish:
      changes_ = kAnyEvent;
      return receiver_.on_end(control.offset) ? nullptr : "an end at the wrong offset";
    case Type::kClose:
    case Type::kFarewell:
      if (control.type == Type::kFarewell && control.key == uint32_t(Farewell::kTakenBack)) {
        peer_farewell_.reset();
      } else if (!receiver_.on_link() || control.offset != receiver_.received()) {
        return "a close at the wrong offset";
      } else if (control.type == Type::kClose) {
        on_peer_closed(control);
      } else {
        peer_farewell_ = control;
      }
      return nullptr;
    case Type::kLeave:
      return on_leave(control);
    case Type::kRndvHint:
    case Type::kRndvRts:
    case Type::kRndvAck:
    case Type::kRndvCancel:
      return on_rndv_record(control);
  }
  return "an unknown record";
}

void Stream::on_opened(const Control& opened) {
  if (opened.flag && receiver_.on_link()) {
    receiver_.expect_header();
  }
  // Our kLeave has told the peer whether to wait for a header.
  if (!opened.flag && sender_.on_link() && !sender_.confirmed() && !leave_.sent) {
    sender_.confirm();
    link_->send({.type = Type::kOpened, .flag = true});
  }
}

const char* Stream::on_ring(const Control& ring) {
  if (!is_ring_size(ring.value)) {
    return "a ring of an illegal size";
  }
  if (moving()) {
    if (move_ != Move::kAwaitingRing || ring.value < sender_.capacity()) {
      return "a ring out of turn, or smaller than the last";
    }
    finish_move(ring);
    return nullptr;
  }
  if (sender_.on_link()) {
    if (!sender_.switch_ring(ring)) {
      return "a ring that was not asked for";
    }
    stalled_ticks_ = waking_ticks_ = 0;
    changes_ |= kWritable;
    pump();
    return nullptr;
  }
  if (!proof_) {
    return nullptr;
  }
  if (!proof_->token_written()) {
    return "a ring before the proof";
  }
  first_ring_ = ring;
  follow_receiver();
  return nullptr;
}

const char* Stream::on_want_room(const Control& want) {
  if (!receiver_.on_link() || !is_ring_size(want.value)) {
    return "a request for a ring of an illegal size";
  }
  // An urgent request may repeat one that has been granted.
  if (receiver_.offering() || want.value == receiver_.capacity() ||
      receiver_.offer_ring(*link_, want.value, move_secret_)) {
    return nullptr;
  }
  if (want.value < receiver_.capacity()) {
    link_->send({.type = Type::kRing, .flag = true, .value = want.value});
  } else if (want.flag) {
    leave(IBWSD_REASON_NO_RESOURCES, false);
  }
  return nullptr;
}

const char* Stream::on_leave(const Control& leave_record) {
  if (!sender_.skip_replay_to(leave_record.value)) {
    return "a replay from an offset that was never sent";
  }
  peer_left_ = true;
  peer_lacked_memory_ = leave_record.key == 1;
  if (leave_record.flag) {
    receiver_.expect_no_needless_header();
  }
  peer_farewell_.reset();
  receiver_.expect_nothing_from(leave_record.offset);
  changes_ |= receiver_.on_ring() ? 0 : kReadable;
  leave(IBWSD_REASON_PEER_LEFT, false);
  pump();
  return nullptr;
}

void Stream::on_peer_closed(const Control& close) {
  const bool had_end = receiver_.has_end();
  peer_closed_ = true;
  reason_ = IBWSD_REASON_CLOSING;
  changes_ = kAnyEvent;
  receiver_.on_end(close.offset);
  proof_.reset();
  // Once both directions have ended, Linux has nothing left to reset.
  if ((close.flag || close.value < sender_.written() || sender_.rndv_pending()) &&
      !(had_end && sender_.finished())) {
    // The link stays until the peer ends it, so that the peer gets its acknowledgement.
    reset_ = true;
    error_ = close.flag && !had_end ? ECONNRESET : error_after_peers_end();
  }
  sender_.abandon();
  reset_guard_.set(false);
}

}  // namespace ibwsd
