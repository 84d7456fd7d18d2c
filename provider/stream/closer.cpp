#include "provider/stream/closer.hpp"

#include <sys/socket.h>

#include "provider/stream/stream.hpp"
#include "provider/support/checks.hpp"

namespace ibwsd {

void Closer::transition(State to) {
  IBWSD_ASSERT(to == State::kByAnchor ? state_ == State::kOpen || state_ == State::kDue
               : to == State::kDue    ? closed() && !close_delivered()
                                      : uint8_t(to) == uint8_t(state_) + 1);
  state_ = to;
}

bool Closer::acknowledged() const {
  return stream_.link_->acknowledged() && !awaits_answer_;
}

bool Closer::has_unread() {
  return stream_.holds_rts() || receiver_.probe() > 0;
}

void Closer::finish() {
  sender_.finish();
  if (sender_.on_link()) {
    finish_.queue();
  } else if (!stream_.peer_needs_link()) {
    stream_.leave(IBWSD_REASON_CLOSING, false);
    stream_.drain_anchor();
  }
  stream_.pump();
}

void Closer::close(bool abortive) {
  if (!closed()) {
    transition(State::kByAnchor);
  }
  ends_by_reset_ = abortive || has_unread();
  stream_.mover_.end_replay_hold();
  stream_.stop_serving_peer();
  if (ends_by_reset_) {
    stream_.reset_guard_.tell_anchor_length();
  }
  stream_.reset_guard_.reset_if_written_unseen();
  if (sender_.on_link() && !stream_.mover_.leaving()) {
    transition(State::kDue);
    sender_.finish();
    stream_.pump();
  } else if (ends_by_reset_) {
    stream_.leave(IBWSD_REASON_CLOSING, false);
  } else {
    stream_.shut_down(SHUT_WR);
    stream_.drain_anchor();
  }
}

void Closer::announce_exit(ExitKind kind, bool abortive) {
  stream_.reset_guard_.reset_if_written_unseen();
  if (!sender_.on_link()) {
    stream_.leave(IBWSD_REASON_CLOSING, false);
  } else if (!closed()) {
    exit_.queue();
    exit_kind_ = kind;
    ends_by_reset_ = abortive;
    stream_.pump();
  }
}

void Closer::cancel_exit() {
  const bool sent = exit_.sent();
  exit_.cancel();
  ends_by_reset_ = closed() && ends_by_reset_;
  if (!sender_.on_link() || exit_kind_ == ExitKind::kCancelled) {
    return;
  }
  if (exit_kind_ == ExitKind::kExit) {
    // Only the peer's kLeave shows that it will not take the link's end for the stream's.
    exit_kind_ = ExitKind::kCancelled;
    stream_.leave(IBWSD_REASON_CLOSING, false);
  } else if (sent && !stream_.moving()) {
    stream_.link_->send_record(record::Exiting{.kind = ExitKind::kCancelled});
  }
}

// The link may end before the record has left, so the anchor says it too.
void Closer::refuse_data() {
  send_close(true);
  stream_.abort(ECONNRESET, IBWSD_REASON_CLOSING);
}

bool Closer::may_release() {
  stream_.reset_guard_.review();
  if (close_delivered() || stream_.peer_closed_ ||
      (state_ == State::kSent && stream_.has_link() && acknowledged())) {
    stream_.reset_guard_.set(false);
    return true;
  }
  if (sender_.on_link()) {
    return false;
  }
  if (ends_by_reset_ || receiver_.probe() > 0) {
    anchor_.reset();
    return true;
  }
  // A token or a header that reached a closed socket would draw a reset, and with it the kernel
  // would drop the bytes and the FIN that it has yet to deliver for us.
  return stream_.was_reset() || (sender_.drained() && (!receiver_.awaits_protocol_bytes() ||
                                                       anchor_.unacknowledged() == 0));
}

bool Closer::outlives_process() {
  if (stream_.over() || close_delivered() || ends_by_reset_) {
    return true;
  }
  if (sender_.on_link()) {
    return sender_.shares_ring() && stream_.link_->tail_visible() &&
           !stream_.reset_guard_.armed() && !stream_.mover_.leaving();
  }
  if (sender_.owes_anchor()) {
    return false;
  }
  // During set-up the peer may delay its ACK for far longer than a close may take.
  return !receiver_.awaits_protocol_bytes() ||
         (sender_.written() == 0 ? anchor_.unsent() : anchor_.unacknowledged()) == 0;
}

bool Closer::delivered() {
  stream_.reset_guard_.review();
  if (stream_.over() || close_delivered()) {
    return true;
  }
  if (sender_.on_link()) {
    return !stream_.mover_.leaving() && !stream_.moving() && !stream_.congested_ &&
           acknowledged() && !stream_.reset_guard_.armed();
  }
  // No FIN has gone ahead, so the peer would take a reset that its own header drew for ours.
  return sender_.drained() && !receiver_.awaits_protocol_bytes();
}

void Closer::send_records() {
  // Bytes that were not posted by then are dropped, and an ending would name an offset past them.
  if (stream_.peer_closed_) {
    for (Queued* record : {&finish_, &exit_}) {
      if (record->due()) {
        record->cancel();
      }
    }
    if (state_ == State::kDue) {
      transition(State::kByAnchor);
    }
  }
  if (!sender_.posted_all()) {
    return;
  }
  if (finish_.take_turn()) {
    anchor_.commit();
    stream_.link_->send_record(record::Finish{.end = sender_.written()});
  }
  if (exit_.take_turn()) {
    awaits_answer_ = stream_.peer_is_shared();
    stream_.quiet_due_ = false;
    stream_.link_->send_record(record::Exiting{ends_by_reset_ || has_unread(), exit_kind_,
                                               sender_.written(), receiver_.consumed()});
  }
  if (state_ == State::kDue) {
    transition(State::kSent);
    awaits_answer_ = stream_.peer_is_shared();
    send_close(ends_by_reset_);
  }
}

void Closer::send_close(bool reset) {
  stream_.quiet_due_ = false;
  stream_.link_->send_record(record::Close{reset, sender_.written(), receiver_.consumed()});
}

// A close that the link does not acknowledge takes the anchor instead, once that is known to work.
// Until then another link may still deliver it.
void Closer::tick() {
  if (!closed() || !sender_.on_link() || !stream_.mover_.stays_on_link()) {
    return;
  }
  const bool has_other_way = stream_.may_use_anchor();
  // The peer is stopped, or other streams are ahead.
  if (!has_other_way && !ends_by_reset_ && stream_.waits_for_link()) {
    return;
  }
  const int patience = ticks_in(std::chrono::milliseconds(has_other_way ? 100 : 1000));
  close_ticks_ = std::min(close_ticks_ + 1, patience);
  if (close_ticks_ < patience) {
    return;
  }
  const bool anchor_works =
      sender_.fallback_probe_sent() && sender_.drained() && anchor_.unacknowledged() == 0;
  if (anchor_works || !has_other_way || ends_by_reset_ || !stream_.can_move()) {
    stream_.close_link();
  } else {
    stream_.send_fallback_probe();
  }
}

const char* Closer::handle(const record::Finish& finish) {
  stream_.changes_ = kAnyEvent;
  stream_.reset_guard_.review_unread();
  stream_.stop_serving_peer();
  if (!receiver_.on_end(finish.end)) {
    return "an end at the wrong offset";
  }
  // A read may report the end at once, and no other holder may take that back.
  anchor_.commit();
  return nullptr;
}

const char* Closer::handle(const record::Close& close) {
  if (!receiver_.on_link() || close.end != receiver_.received()) {
    return "a close at the wrong offset";
  }
  on_peer_closed(close);
  answer_peers_end();
  return nullptr;
}

const char* Closer::handle(const record::Exiting& exiting) {
  const bool stands = exiting.kind != ExitKind::kCancelled;
  if (stands && (!receiver_.on_link() || exiting.end != receiver_.received())) {
    return "a close at the wrong offset";
  }
  peer_exit_ = stands ? std::optional(exiting) : std::nullopt;
  if (stands) {
    answer_peers_end();
  }
  return nullptr;
}

const char* Closer::handle(const record::Idle& idle) {
  awaits_answer_ = awaits_answer_ && !idle.answers_end;
  stream_.on_data(0, ImmData::of(idle.consumed));
  return nullptr;
}

// The peer keeps what is unread here until it has this answer, since a process that is stopped or
// killed leaves another holder nothing of its ring.
void Closer::answer_peers_end() {
  if (stream_.is_shared()) {
    anchor_.commit();
    stream_.link_->send_record(record::Idle{receiver_.consumed(), true});
  }
}

void Closer::on_peer_closed(const record::Close& close) {
  const bool had_end = receiver_.has_end();
  stream_.peer_closed_ = true;
  stream_.reason_ = IBWSD_REASON_CLOSING;
  stream_.changes_ = kAnyEvent;
  receiver_.on_end(close.end);
  stream_.mover_.give_up_proof();
  sender_.withhold_fin(false);
  // Once both directions have ended, Linux has nothing left to reset.
  if ((close.reset || close.consumed < sender_.written() || sender_.rndv_pending()) &&
      !(had_end && sender_.finished())) {
    // The link stays until the peer ends it, so that the peer gets its acknowledgement.
    stream_.reset_ = true;
    stream_.fin_before_reset_ = had_end || !close.reset;
    stream_.error_ = close.reset && !had_end ? ECONNRESET : stream_.error_after_peers_end();
  }
  sender_.abandon();
  stream_.reset_guard_.set(false);
  stream_.reset_guard_.review_unread();
}

void Closer::on_peer_died(std::optional<uint64_t> anchor_length, uint64_t consumed) {
  receiver_.set_quiet(true);
  if (!anchor_length) {
    return;
  }
  last_holder_died_ = true;
  receiver_.on_last_holder_died(*anchor_length);
  if (consumed < sender_.written() && stream_.offloaded() && !stream_.over() &&
      !receiver_.lost_ring()) {
    on_peer_closed({true, receiver_.received(), consumed});
  }
}

void Closer::on_new_link() {
  finish_.repeat();
  exit_.repeat();
  if (state_ == State::kSent) {
    transition(State::kDue);
  }
}

void Closer::on_link_closed(bool fault) {
  if (state_ == State::kSent && acknowledged()) {
    transition(State::kDelivered);
  }
  // A peer that replays is alive, and the record that took its Exiting record back may have been
  // lost. One that has had our fallback probe ends the link without exiting.
  if (peer_exit_ && !fault && !sender_.fallback_probe_sent() && !stream_.mover_.leaving() &&
      !stream_.over() && !receiver_.replay_began() &&
      (peer_exit_->kind == ExitKind::kExit ||
       (anchor_.events() & (POLLRDHUP | POLLERR)) == POLLRDHUP)) {
    on_peer_closed({peer_exit_->reset, peer_exit_->end, peer_exit_->consumed});
  }
  if (exit_kind_ == ExitKind::kCancelled && !stream_.mover_.peer_left() && !stream_.peer_closed_) {
    stream_.abort(ECONNRESET, IBWSD_REASON_CLOSING);
  }
  if (!close_delivered()) {
    stream_.reset_guard_.reset_if_written_unseen();
  }
}

}  // namespace ibwsd
