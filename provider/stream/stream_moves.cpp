// How a stream moves between its anchor and its links.
#include <sys/socket.h>

#include "provider/stream/stream.hpp"

namespace ibwsd {
namespace {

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
  changes_ |= sender_.rndv_pending() || rndv_.fetching() > 0 ? kReadable | kWritable : 0;
  cancel_rndv_or_abort();
  sender_.pause();
  rndv_.reset();
}

void Stream::move_to(Link& link) {
  on_link_lost();
  for (QueuedRecord* queued : {&finish_, &close_, &farewell_}) {
    queued->repeat();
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

void Stream::send_fallback_probe() {
  if ((moving() || closed_) && sender_.on_link() && !link_closing_ && !strict_) {
    sender_.send_fallback_probe();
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
  decline_rts();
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
    fallback_probe_error_ = error;
    close_link();
  } else if (error != 0) {
    // If the peer is gone, it was our own header that drew this reset.
    follow_receiver();
    if (!peer_closed_) {
      reset_with(fallback_probe_error_ != 0 ? fallback_probe_error_ : error);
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
  if (peer_farewell_ && !fault && !sender_.fallback_probe_sent() && !leaving() && !peer_closed_ &&
      !reset_ && !receiver_.replay_began() &&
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
  rndv_.reset();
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
  if (holds_rts()) {
    rndv_.tick(*link_);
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

bool Stream::on_kernel() const {
  return link_ == nullptr && !reset_ && !peer_closed_ && sender_.drained() &&
         receiver_.on_anchor_only();
}

bool Stream::may_return_to_kernel() const {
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
