// How the program lets go of a stream, and what keeps its end from being a false one.
#include <sys/socket.h>

#include "provider/stream/stream.hpp"

namespace ibwsd {

void Stream::review_reset_guard() {
  bool at_risk = sender_.owes_anchor();
  if (sender_.on_link() && reset_guard_.armed()) {
    const bool arrived = sender_.shares_ring()
                             ? link_->tail_visible()
                             : !quiet_due_ && sender_.unposted() == 0 && link_->acknowledged();
    at_risk = at_risk || !arrived || moving() || sender_.rndv_pending();
  }
  // Bytes that a reset has dropped stay missing.
  reset_guard_.set(at_risk || (reset_ && reset_guard_.armed()));
}

// Such bytes have no place in the stream's order, and an end that ignored them would be false.
bool Stream::reset_if_written_unseen() {
  const bool unseen = sender_.on_link() && sender_.anchor_has_strays();
  if (unseen) {
    abort(ECONNRESET, IBWSD_REASON_UNSEEN_IO);
  }
  return unseen;
}

void Stream::abort_for_lack_of_memory() {
  lacked_memory_ = true;
  abort(ECONNRESET, IBWSD_REASON_NO_RESOURCES);
}

// The rings go with the link. What they hold must fit on the heap or come again in the peer's
// replay, or the stream fails.
void Stream::secure_link_bytes() {
  const bool comes_again = peer_left_ && !replay_skips_unread_ && !peer_closed_ && !reset_ &&
                           !peer_farewell_ && !last_holder_died_;
  if (!receiver_.reserve_leftover()) {
    receiver_.drop_unread();
    if (!comes_again) {
      receiver_.fail(ECONNRESET);
      abort_for_lack_of_memory();
    }
  }
  cancel_rndv_or_abort();
  if (!close_delivered_ && !last_holder_died_ && !sender_.reserve_replay()) {
    abort_for_lack_of_memory();
  }
}

void Stream::tell_anchor_length() {
  if (link_ != nullptr) {
    const bool believe_reset = shared_ || reset_ || closed_abortively_;
    link_->on_anchor_length(believe_reset ? std::nullopt : std::optional(sender_.anchor_length()));
  }
}

void Stream::on_shared() {
  shared_ = true;
  tell_anchor_length();
}

void Stream::close(bool abortive) {
  closed_ = true;
  closed_abortively_ = abortive || has_unread();
  replay_hold_ticks_ = 0;
  if (closed_abortively_) {
    tell_anchor_length();
  }
  reset_if_written_unseen();
  if (sender_.on_link() && !leaving()) {
    close_.due = true;
    sender_.finish();
    pump();
  } else if (closed_abortively_) {
    leave(IBWSD_REASON_CLOSING, false);
  } else {
    shut_down(SHUT_WR);
    drain_anchor();
  }
}

// A close that the link does not acknowledge takes the anchor instead, once that is known to work.
// Until then another link may still deliver it.
void Stream::tick_close() {
  const int patience = static_cast<int>(std::chrono::milliseconds(strict_ ? 1000 : 100) / kTick);
  close_ticks_ = std::min(close_ticks_ + 1, patience);
  if (close_ticks_ < patience) {
    return;
  }
  const bool anchor_works =
      sender_.fallback_probe_sent() && sender_.drained() && anchor_.unacknowledged() == 0;
  if (anchor_works || strict_ || closed_abortively_ || !can_move()) {
    close_link();
  } else {
    send_fallback_probe();
  }
}

bool Stream::may_release() {
  review_reset_guard();
  if (close_delivered_ || peer_closed_ || (close_.sent && link_ && link_->acknowledged())) {
    reset_guard_.set(false);
    return true;
  }
  if (sender_.on_link()) {
    return false;
  }
  if (closed_abortively_ || receiver_.probe() > 0) {
    anchor_.reset();
    return true;
  }
  // A token or a header that reached a closed socket would draw a reset, and with it the kernel
  // would drop the bytes and the FIN that it has yet to deliver for us.
  return reset_ || (sender_.drained() &&
                    (!receiver_.awaits_protocol_bytes() || anchor_.unacknowledged() == 0));
}

bool Stream::outlives_process() {
  if (peer_closed_ || reset_ || close_delivered_ || closed_abortively_) {
    return true;
  }
  if (sender_.on_link()) {
    return sender_.shares_ring() && link_->tail_visible() && !reset_guard_.armed() && !leaving();
  }
  if (sender_.owes_anchor()) {
    return false;
  }
  // During set-up the peer may delay its ACK for far longer than a close may take.
  return !receiver_.awaits_protocol_bytes() ||
         (sender_.written() == 0 ? anchor_.unsent() : anchor_.unacknowledged()) == 0;
}

void Stream::say_farewell(Farewell kind, bool abortive) {
  reset_if_written_unseen();
  if (!sender_.on_link()) {
    leave(IBWSD_REASON_CLOSING, false);
  } else if (!closed_) {
    farewell_.due = true;
    farewell_kind_ = kind;
    closed_abortively_ = abortive;
    pump();
  }
}

void Stream::take_back_farewell() {
  const bool sent = std::exchange(farewell_, {}).sent;
  closed_abortively_ = closed_ && closed_abortively_;
  if (!sender_.on_link() || farewell_kind_ == Farewell::kTakenBack) {
    return;
  }
  if (farewell_kind_ == Farewell::kExit) {
    // Only the peer's kLeave shows that it will not take the link's end for the stream's.
    farewell_kind_ = Farewell::kTakenBack;
    leave(IBWSD_REASON_CLOSING, false);
  } else if (sent && !moving()) {
    link_->send({.type = Control::Type::kFarewell, .key = uint32_t(Farewell::kTakenBack)});
  }
}

bool Stream::delivered() {
  review_reset_guard();
  if (peer_closed_ || reset_ || close_delivered_) {
    return true;
  }
  if (sender_.on_link()) {
    return !leaving() && !moving() && !congested_ && link_->acknowledged() && !reset_guard_.armed();
  }
  // No FIN has gone ahead, so the peer would take a reset that its own header drew for ours.
  return sender_.drained() && !receiver_.awaits_protocol_bytes();
}

}  // namespace ibwsd
