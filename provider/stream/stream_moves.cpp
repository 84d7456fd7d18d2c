// The stream as the peer and the link see it. stream_io.cpp has what the program sees.
#include <sys/socket.h>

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

constexpr int ticks_in(std::chrono::milliseconds span) {
  return static_cast<int>(span / Stream::kTick);
}

// A dying process closes its link and its anchor in no certain order, and the one explains the
// other.
constexpr int kTicksToDie = ticks_in(std::chrono::milliseconds(200));

}  // namespace

void Stream::attach(Link& link, Role role, const Secrets& secrets) {
  link_ = &link;
  was_attached_ = true;
  move_secret_ = secrets.move_secret;
  proof_.emplace(role, secrets, link, sender_, receiver_);
  if (link.shares_rings()) {
    receiver_.defer_reset();
  }
  tell_anchor_length();
}

void Stream::start_proof() {
  if (proof_) {
    proof_->start();
  }
}

bool Stream::can_move() const {
  return offloaded() && sender_.confirmed() && receiver_.expects_header() && !leaving() &&
         !link_closing_ && !peer_farewell_;
}

void Stream::on_link_lost() {
  move_ = Move::kLinkLost;
  changes_ |= sender_.lending() || borrower_.fetching() > 0 ? kReadable | kWritable : 0;
  recall_or_abort();
  sender_.pause();
  borrower_.reset();
}

void Stream::move_to(Link& link) {
  on_link_lost();
  for (Notice* notice : {&finish_, &close_, &farewell_}) {
    notice->repeat();
  }
  link_ = &link;
  move_ = Move::kAwaitingMove;
  if (reset_) {
    return link.close();
  }
  sender_.use(link);
  if (!receiver_.move_to(link)) {
    reason_ = IBWSD_REASON_NO_RESOURCES;
    close_link();
  }
}

const char* Stream::on_move(const Control& move) {
  if (move_ != Move::kAwaitingMove || !sender_.rewind(move)) {
    return "a move out of turn, or to an offset that was never sent";
  }
  // The peer has yet to send what was lost.
  receiver_.set_quiet(false);
  move_ = Move::kAwaitingRing;
  return nullptr;
}

void Stream::finish_move(const Control& ring) {
  if (!sender_.resume(ring)) {
    move_ = Move::kStranded;
    reason_ = IBWSD_REASON_NO_RESOURCES;
    close_link();
    return;
  }
  move_ = Move::kNone;
  on_written();
  written_at_shrink_ = UINT64_MAX;
  growth_refused_ = false;
  stalled_ticks_ = 0;
  changes_ |= kWritable;
  pump();
}

void Stream::knock() {
  if ((moving() || closed_) && sender_.on_link() && !link_closing_ && !strict_) {
    sender_.knock();
    receiver_.excuse_reset();
    drain_anchor();
  }
}

void Stream::leave(ibwsd_reason reason, bool refill) {
  if (std::exchange(replay_hold_ticks_, 0) > 0) {
    changes_ |= kWritable;
    drain_anchor();
  }
  if (refill) {
    refill_ = true;
    receiver_.prefer_anchor();
    receiver_.advance();
  }
  if (link_ == nullptr || leaving() || (closed_ && sender_.on_link())) {
    return;
  }
  decline_loan();
  leave_.due = true;
  reason_ = reason;
  proof_.reset();
  changes_ |= sender_.on_link() ? 0 : kWritable;
  link_ticks_left_ = ticks_in(std::chrono::milliseconds(200));
  pump();
  if (move_ == Move::kLinkLost) {
    close_link();
  }
}

void Stream::abort(int error, ibwsd_reason reason) {
  reason_ = reason;
  reset_with(error);
  anchor_.reset();
}

void Stream::reset_with(int error) {
  receiver_.on_error(error);
  if (!std::exchange(reset_, true)) {
    error_ = error;
    changes_ = kAnyEvent;
  }
  tell_anchor_length();
  proof_.reset();
  sender_.abandon();
  close_link();
}

void Stream::close_link() {
  link_ticks_left_ = 0;
  if (link_ != nullptr && !std::exchange(link_closing_, true)) {
    link_->close();
  }
}

void Stream::pump_records() {
  // Bytes that were not posted by then are dropped, and an ending would name an offset past them.
  if (peer_closed_) {
    finish_.due = farewell_.due = close_.due = false;
  }
  if (sender_.unposted() > 0 || sender_.lending()) {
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
    link_->send({.type = Type::kLeave,
                 .flag = !sender_.confirmed(),
                 .key = reason_ == IBWSD_REASON_NO_RESOURCES ? 1U : 0U,
                 .offset = sender_.anchor_length(),
                 .value = refill_ ? receiver_.consumed() : receiver_.received()});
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

void Stream::on_data(size_t size, Stamp stamp) {
  if (reset_ || peer_closed_) [[unlikely]] {
    return;
  }
  const bool was_writable = sender_.writable();
  if (!sender_.take_credit(stamp.credit)) [[unlikely]] {
    violated("credit for bytes that were never sent");
    return;
  }
  changes_ |= sender_.writable() && !was_writable ? kWritable : 0;
  if (sender_.lending()) [[unlikely]] {
    pump();
  }
  if (size > 0 && read_shut_ && sender_.finished() && !closed_ && sender_.on_link()) [[unlikely]] {
    refuse_data();
    return;
  }
  if (!receiver_.on_data(size, stamp.quiet)) [[unlikely]] {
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
    on_data(offset - receiver_.received(), Stamp::of(sender_.consumed()));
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
      on_data(0, Stamp::of(control.offset));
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
    case Type::kAppetite:
    case Type::kLoan:
    case Type::kTaken:
    case Type::kRecall:
      return on_loan_record(control);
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
  if ((close.flag || close.value < sender_.written() || sender_.lending()) &&
      !(had_end && sender_.finished())) {
    // The link stays until the peer ends it, so that the peer gets its acknowledgement.
    reset_ = true;
    error_ = close.flag && !had_end ? ECONNRESET : error_after_peers_end();
  }
  sender_.abandon();
  reset_guard_.set(false);
}

void Stream::follow_receiver() {
  receiver_.advance();
  if (proof_ && proof_->check() &&
      !receiver_.offer_ring(*link_, link_->first_ring_size(), move_secret_)) {
    leave(IBWSD_REASON_NO_RESOURCES, false);
  }
  // No byte goes to a peer that has not proved itself, even if its ring is known.
  // A close on the link would not wait for what write_or_queue() has left for the anchor.
  if (proof_ && proof_->peer_proven() && first_ring_ && sender_.drained()) {
    if (sender_.open(*link_, *first_ring_)) {
      proof_.reset();
      changes_ |= kWritable;
    } else {
      leave(IBWSD_REASON_NO_RESOURCES, false);
    }
  }
  if (last_unread_ && !reset_ && !closed_ && receiver_.cut_off_after(*last_unread_)) {
    abort(ECONNRESET, IBWSD_REASON_CLOSING);
  }
  if (const int failure = receiver_.failure(); failure == EPROTO && !reset_) {
    violation_ = "a replay with a wrong header";
    abort(ECONNRESET, IBWSD_REASON_LINK_FAILED);
  } else if (failure != 0) {
    reset_with(failure);
  } else if (receiver_.peer_vanished() && !std::exchange(peer_closed_, true)) {
    sender_.abandon();
    reset_guard_.set(false);
    changes_ = kAnyEvent;
  }
}

void Stream::drain_anchor() {
  // A FIN must not precede the reset of an abortive close.
  if (reset_ || peer_closed_ || (closed_ && closed_abortively_)) {
    return;
  }
  review_reset_guard();
  if (replay_hold_ticks_ > 0) {
    return;
  }
  const int error = sender_.drain();
  if (error == 0) {
    review_reset_guard();
  }
  if (error != 0 && sender_.on_link()) {
    // Our knock drew a reset, and the link may hold the peer's last records.
    knock_error_ = error;
    close_link();
  } else if (error != 0) {
    // If the peer is gone, it was our own header that drew this reset.
    follow_receiver();
    if (!peer_closed_) {
      reset_with(knock_error_ != 0 ? knock_error_ : error);
    }
  }
}

void Stream::on_link_closed(bool fault) {
  using Parting = Receiver::Parting;
  fault = std::exchange(move_, Move::kNone) != Move::kNone || fault;
  close_delivered_ = close_.sent && link_->acknowledged();
  // A peer that replays is alive, and the record that took its farewell back may have been lost.
  // One that has had our knock ends the link without exiting.
  const bool peer_exits = peer_farewell_ && peer_farewell_->key == uint32_t(Farewell::kExit);
  if (peer_farewell_ && !fault && !sender_.knocked() && !leaving() && !peer_closed_ && !reset_ &&
      !receiver_.replay_began() &&
      (peer_exits || (anchor_.events() & (POLLRDHUP | POLLERR)) == POLLRDHUP)) {
    on_peer_closed(*peer_farewell_);
  }
  if (farewell_kind_ == Farewell::kTakenBack && !peer_left_ && !peer_closed_) {
    abort(ECONNRESET, IBWSD_REASON_CLOSING);
  }
  if (!close_delivered_) {
    reset_if_written_unseen();
  }
  secure_link_bytes();
  Parting parting = leaving() ? Parting::kAgreed : Parting::kUnexplained;
  if (peer_closed_ || reset_) {
    parting = Parting::kFinal;
  } else if (peer_exits && !peer_farewell_->flag) {
    parting = Parting::kFarewell;
  } else if (fault || (peer_farewell_ && peer_farewell_->flag)) {
    parting = Parting::kFault;
  } else if (peer_farewell_) {
    receiver_.set_quiet(true);
  }
  // A peer that lives sends its header now. If it has died, ours would draw a reset that could not
  // be told from one that reports lost bytes, so the peer's FIN gets some time to come first.
  if (parting == Parting::kUnexplained && !link_closing_ && !closed_ && sender_.on_link() &&
      receiver_.expects_header() && !receiver_.anchor_spoke()) {
    replay_hold_ticks_ = kTicksToDie;
  }
  if (reason_ == IBWSD_REASON_NONE) {
    reason_ = fault ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_PEER_LEFT;
  }

  proof_.reset();
  link_closing_ = true;
  link_ticks_left_ = 0;
  borrower_.reset();
  receiver_.on_link_closed(parting);
  // The peer may have given up first, but its reset is not the cause.
  if (strict_ && fault && sender_.on_link() && !close_delivered_) {
    abort(ETIMEDOUT, reason_);
  }
  follow_receiver();
  if (close_delivered_ || last_holder_died_) {
    peer_closed_ = peer_closed_ || (last_holder_died_ && sender_.on_link());
    sender_.abandon();
    reset_guard_.set(false);
  } else if (strict_ && sender_.on_link() && sender_.needs_replay()) {
    abort(ECONNRESET, reason_);
  }
  sender_.return_to_anchor();
  if (!sender_.drained() && (parting != Parting::kAgreed || receiver_.has_end())) {
    receiver_.excuse_reset();
  }
  link_ = nullptr;
  drain_anchor();
  changes_ = kAnyEvent;
}

void Stream::on_anchor_ready() {
  if (link_ != nullptr && !link_closing_ && receiver_.anchor_spoke()) {
    if (!link_->shares_rings() || receiver_.replay_began() || peer_closed_ || closed_) {
      close_link();
    } else if (link_ticks_left_ == 0) {
      link_ticks_left_ = kTicksToDie;
    }
  }
  if (replay_hold_ticks_ > 0 && receiver_.anchor_spoke()) {
    replay_hold_ticks_ = 0;
  }
  changes_ |= (receiver_.on_ring() ? 0 : kReadable | POLLRDHUP | POLLPRI) |
              (sender_.on_link() ? 0 : kWritable);
  follow_receiver();
  drain_anchor();
  if (proof_ && first_ring_) {
    follow_receiver();
  }
}

void Stream::tick() {
  pump();
  if (holds_loan()) {
    borrower_.tick(*link_);
  }
  if (sender_.on_link() && !moving()) {
    tick_sender();
  }
  if (proof_) {
    const bool held = proof_->holds_sends();
    const bool paced = proof_->paces_sends();
    proof_->tick();
    changes_ |=
        (held && !proof_->holds_sends()) || (paced && !proof_->paces_sends()) ? kWritable : 0;
    follow_receiver();
  }
  if (waking_ticks_ > 0 && --waking_ticks_ == 0) {
    changes_ |= kWritable;
  }
  if (link_ticks_left_ > 0 && --link_ticks_left_ == 0) {
    close_link();
  }
  if (closed_ && sender_.on_link() && !leaving() && !link_closing_) {
    tick_close();
  }
  if (replay_hold_ticks_ > 0 && --replay_hold_ticks_ == 0) {
    changes_ |= kWritable;
    drain_anchor();
  }
  if (in_doubt() && ++doubtful_ticks_ == ticks_in(kLongestDoubt)) {
    abort(ETIMEDOUT, IBWSD_REASON_PROOF_FAILED);
  }
}

bool Stream::plain() const {
  return link_ == nullptr && !reset_ && !peer_closed_ && sender_.drained() &&
         receiver_.on_anchor_only();
}

bool Stream::may_become_plain() const {
  return !reset_ && !peer_closed_ && receiver_.may_reach_anchor();
}

bool Stream::ended_as_anchor_did() {
  return peer_closed_ && !reset_ && receiver_.probe() == 0 && anchor_.unread() == 0 &&
         (anchor_.events() & POLLRDHUP) != 0;
}

void Stream::hand_to_kernel() {
  sender_.drain();
  if (read_shut_) {
    anchor_.shut_down(SHUT_RD);
  }
}

}  // namespace ibwsd
