#include "provider/stream/stream.hpp"

#include <sys/socket.h>

namespace ibwsd {
namespace {

const char* handle_by_first(const auto& record, auto& part, auto&... others) {
  if constexpr (requires { part.handle(record); }) {
    return part.handle(record);
  } else {
    return handle_by_first(record, others...);
  }
}

}  // namespace

// ---- The program's calls.

IoResult Stream::write(IoCursor& from, int flags, bool gather) {
  if (writes_to_link()) [[likely]] {
    return write_to_link(from, flags, gather);
  }
  return write_elsewhere(from, flags);
}

IoResult Stream::write_or_queue(IoCursor& from, int flags) {
  const size_t size = from.remaining();
  if (const IoResult sent = write_elsewhere(from, flags); sent < 0 && sent != -EAGAIN) {
    return sent;
  }
  if (from.remaining() > 0) {
    sender_.inject(from.contiguous());
    reset_guard_.review();
    if (!anchor_.commit()) {
      return -EAGAIN;
    }
    from.skip(from.remaining());
  }
  return static_cast<IoResult>(size);
}

IoResult Stream::write_to_link(IoCursor& from, int flags, bool gather) {
  const bool was_held = cork_.holds();
  cork_.on_write(flags, from.remaining(), sender_.unposted());
  gather = cork_.holds() || (gather && !was_held);
  IoResult total = 0;
  if (from.remaining() + sender_.depth() / 4 > sender_.room()) [[unlikely]] {
    if (!moving() && !mover_.link_ending() && !sender_.rndv_pending()) {
      sizer_.make_room(*link_, from.remaining(), (flags & MSG_DONTWAIT) == 0);
    }
    while (from.remaining() > 0 && sender_.room_behind_rndv() > 0) {
      const size_t accepted = sender_.accept_behind_rndv(from);
      if (accepted == 0) {
        return -EFAULT;
      }
      total += static_cast<IoResult>(accepted);
    }
  }
  if (!gather && !is_shared() && write_inline(from.contiguous())) {
    total = static_cast<IoResult>(from.remaining());
    from.skip(total);
  }
  while (from.remaining() > 0 && sender_.room() > 0) {
    const size_t accepted = sender_.accept(from);
    if (accepted == 0) [[unlikely]] {
      pump();
      return -EFAULT;
    }
    total += static_cast<IoResult>(accepted);
    if (!gather) {
      pump();
    }
    on_written();
  }
  if (was_held && total == 0 && !cork_.holds()) [[unlikely]] {
    pump();
  }
  if (!sender_.writable()) [[unlikely]] {
    push();
  }
  return total > 0 || from.remaining() == 0 ? total : -EAGAIN;
}

IoResult Stream::write_elsewhere(IoCursor& from, int flags) {
  // Counting the unread bytes may have taken the anchor's error.
  if (receiver_.failure() != 0) {
    follow_receiver();
  }
  if (error_ != 0) {
    return -take_error();
  }
  if (reset_ || sender_.finished()) {
    return -EPIPE;
  }
  const size_t size = from.remaining();
  if (size == 0 && (peer_closed_ || holds_sends() || !sender_.drained())) {
    return 0;
  }
  if (peer_closed_) {
    // As on Linux, the first write succeeds, and the reset that it draws fails the next.
    constexpr size_t kSendBuffer = 1 << 20;
    const size_t taken = std::min(size, kSendBuffer);
    from.skip(taken);
    may_use_anchor() || has_link() ? reset_with(error_after_peers_end()) : abort_after_peers_fin();
    return static_cast<IoResult>(taken);
  }
  if (holds_sends() || mover_.holds_replay()) {
    return -EAGAIN;
  }
  const IoResult sent = sender_.write_to_anchor(from, flags);
  reset_guard_.review();
  if (sent > 0) {
    // As in Proof::on_propose().
    if (receiver_.signs().expecting()) {
      sender_.push();
    }
    reset_guard_.tell_anchor_length();
  }
  if (sent < 0 && sent != -EAGAIN && sent != -EFAULT) {
    on_anchor_error(static_cast<int>(-sent));
    reset_with(0);
    fin_before_reset_ = fin_before_reset_ || sent == -EPIPE;
  }
  return sent;
}

IoResult Stream::read(IoCursor& into, bool peek) {
  if (into.remaining() == 0) [[unlikely]] {
    const IoResult next = receiver_.probe();
    return next > 0 ? 0 : end_of_input(next);
  }
  const bool moving = !receiver_.on_ring();
  const IoResult got = peek ? receiver_.peek(into) : receiver_.read(into);
  if (last_unread_ && got > 0 && !peek) [[unlikely]] {
    *last_unread_ -= std::min<size_t>(got, *last_unread_);
  }
  if (moving) [[unlikely]] {
    follow_receiver();
  }
  if (got <= 0) {
    return end_of_input(got);
  }
  if (reset_guard_.armed_for_unread()) [[unlikely]] {
    reset_guard_.review_unread();
  }
  if (receiver_.consumed() - credit_sent_ >= receiver_.credit_step()) [[unlikely]] {
    pump();
  }
  return got;
}

IoResult Stream::end_of_input(IoResult result) {
  if (result == -EFAULT || (result == -EAGAIN && !reset_ && !read_shut_)) {
    return result;
  }
  // EPIPE is the mark of a reset that came after the end, and reads still report that end.
  return error_ != 0 && error_ != EPIPE ? -take_error() : 0;
}

uint32_t Stream::events(size_t low_water) {
  bool readable = receiver_.unread_in_ring() >= low_water;
  if (!receiver_.on_ring()) {
    readable = low_water > 1 ? receiver_.available(low_water) >= low_water : receiver_.probe() > 0;
    follow_receiver();
  }
  const bool input_shut = read_shut_ || reset_ || receiver_.ended();
  const bool output_shut = reset_ || sender_.finished();

  uint32_t events = (readable ? kReadable : 0) | (error_ != 0 ? POLLERR : 0);
  if (!receiver_.on_link() && receiver_.signs().has_urgent_data()) {
    events |= POLLPRI;
  }
  if (input_shut) {
    events |= kReadable | POLLRDHUP | (output_shut ? POLLHUP : 0);
  }
  if (output_shut || peer_closed_) {
    events |= kWritable;
  } else if (sender_.on_link()) {
    events |= sender_.writable() && writes_to_link() ? kWritable : 0;
  } else if (!blocks_sends() && sender_.drained()) {
    events |= anchor_.events() & (kWritable | POLLERR | POLLHUP);
  }
  return events;
}

size_t Stream::unsent() const {
  // Bytes that have been read may lack credit for as long as the ring is not a quarter full.
  const size_t unread = sender_.on_link() ? sender_.unread() : 0;
  const size_t at_peer = std::max<size_t>(buffers_.of_peer().receive, sender_.depth() / 4);
  return std::max(sender_.unsent(), unread - std::min(unread, at_peer));
}

int Stream::shut_down(int how) {
  // A reset on the anchor is found only behind the unread bytes.
  if (link_ == nullptr && !closer_.closed() && !peer_closed_ && (anchor_.events() & POLLERR) != 0) {
    return ENOTCONN;
  }
  if (how != SHUT_RD) {
    reset_guard_.reset_if_written_unseen();
  }
  const bool was_over = reset_ || (sender_.finished() && receiver_.ended());
  read_shut_ = read_shut_ || how != SHUT_WR;
  changes_ = kAnyEvent;
  if (how != SHUT_RD && !sender_.finished()) {
    closer_.finish();
  }
  if (read_shut_ && sender_.finished()) {
    stop_serving_peer();
  }
  if (read_shut_ && sender_.finished() && !last_unread_ && !closer_.closed() && !on_kernel()) {
    last_unread_ = receiver_.available(kMostStaged);
  }
  return was_over ? ENOTCONN : 0;
}

void Stream::stop_serving_peer() {
  if (peer_needs_link()) {
    sender_.withhold_fin(false);
    if (sender_.finished() && !sender_.on_link()) {
      closer_.finish();
    }
  }
}

void Stream::pump() {
  if (link_ == nullptr || moving()) {
    return;
  }
  if (sender_.rndv_pending()) [[unlikely]] {
    sender_.accept_cancelled_bytes();
    changes_ |= sender_.rndv_pending() ? 0 : kWritable;
  }
  if (cork_.holds() && (sender_.finished() || closer_.exiting() || mover_.leaving())) [[unlikely]] {
    cork_.release();
  }
  if (sender_.unposted() > 0 && !cork_.holds() && sender_.post(ImmData::of(receiver_.consumed()))) {
    credit_sent_ = receiver_.consumed();
  }
  congested_ = (sender_.unposted() > 0 && !cork_.holds()) || sender_.rndv_pending();
  const uint64_t credit = receiver_.consumed() - credit_sent_;
  if (credit > 0 && credit >= receiver_.credit_step()) [[unlikely]] {
    congested_ = !send_credit(false) || congested_;
  }
  if (closer_.has_record_due() || mover_.leaving()) [[unlikely]] {
    closer_.send_records();
    mover_.send_records();
  }
  if (!quiet_due_ && reset_guard_.armed()) [[unlikely]] {
    reset_guard_.review();
  }
}

bool Stream::send_credit(bool quiet) {
  ImmData imm = ImmData::of(receiver_.consumed(), quiet);
  // If bytes stay unread, the peer must know of them before it is killed.
  imm.solicited = quiet && sender_.unread() > 0;
  const bool sent = link_->write({}, 0, {}, 0, imm);
  credit_sent_ = sent ? receiver_.consumed() : credit_sent_;
  return sent;
}

void Stream::tick_sender() {
  const bool idle = std::exchange(written_at_tick_, sender_.written()) == sender_.written();
  if (quiet_due_ && idle && !congested_ && !cork_.holds()) {
    quiet_due_ = congested_ = !send_credit(true);
  }
  rings_.tick();
}

bool Stream::needs_tick() const {
  if (sender_.on_link() && !moving()) {
    if (quiet_due_ && !(congested_ && written_at_tick_ == sender_.written())) [[likely]] {
      return true;
    }
    // The acknowledgement that disarms it raises no event.
    if (reset_guard_.armed() && !congested_ && !mover_.link_ending()) {
      return true;
    }
    if (sizer_.needs_tick()) {
      return true;
    }
  }
  // No event tells when the anchor's last bytes are acknowledged.
  const bool awaits_anchor = closer_.closed() && (sender_.drained() || sender_.on_link());
  return cork_.holds() || awaits_anchor || holds_rts() || mover_.needs_tick();
}

// ---- Other holders, and a lack of memory.

void Stream::abort_for_lack_of_memory() {
  lacked_memory_ = true;
  abort(ECONNRESET, IBWSD_REASON_NO_RESOURCES);
}

void Stream::on_closed_before_link() {
  // It may have been a reset, which the program is to hear of.
  receiver_.probe();
  follow_receiver();
  peer_closed_ = true;
  reason_ = IBWSD_REASON_CLOSING;
  changes_ = kAnyEvent;
}

void Stream::on_shared() {
  receiver_.on_shared();
  sender_.on_shared();
  buffers_.queue();
  buffers_.follow();
  reset_guard_.tell_anchor_length();
}

void Stream::on_superseded() {
  rndv_.forget_receive();
  sender_.abandon();
  close_link();
}

// ---- Following the carriers.

void Stream::pause() {
  changes_ |= sender_.rndv_pending() || rndv_.is_fetching() ? kReadable | kWritable : 0;
  rndv_.cancel_or_abort();
  cork_.release();
  sender_.pause();
  rndv_.forget_receive();
}

void Stream::resume() {
  on_written();
  sizer_.on_new_link();
  buffers_.tell();
  changes_ |= kWritable;
  pump();
}

void Stream::abort(int error, ibwsd_reason reason) {
  reason_ = reason;
  reset_with(error);
  anchor_.reset();
}

// The peer may only have shut its side down, and must not take the lack of an answer for the end.
// The reset drops what the anchor has of its bytes, so those are taken first.
void Stream::abort_after_peers_fin() {
  receiver_.available(SIZE_MAX);
  abort(anchor_.unread() == 0 ? error_after_peers_end() : ECONNRESET, IBWSD_REASON_CLOSING);
}

void Stream::reset_with(int error) {
  receiver_.on_error(error);
  if (!std::exchange(reset_, true)) {
    fin_before_reset_ = error == EPIPE || receiver_.has_end();
    error_ = error;
    changes_ = kAnyEvent;
  }
  reset_guard_.tell_anchor_length();
  mover_.give_up_proof();
  sender_.abandon();
  close_link();
}

void Stream::follow_receiver() {
  receiver_.advance();
  if (needs_link() && !over() && !closer_.closed()) {
    receiver_.stage_until_on_anchor();
  }
  mover_.follow_proof();
  if (last_unread_ && !reset_ && !closer_.closed() && receiver_.cut_off_after(*last_unread_)) {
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
  if (reset_ || peer_closed_ || (closer_.closed() && closer_.ends_by_reset())) {
    return;
  }
  reset_guard_.review();
  if (mover_.holds_replay()) {
    return;
  }
  const int error = sender_.drain();
  if (error == 0) {
    reset_guard_.review();
  } else if (error == ECONNRESET) {
    receiver_.on_unreported_reset();
  }
  if (error != 0 && sender_.on_link()) {
    // Our fallback probe drew a reset, and the link may hold the peer's last records.
    taken_error_ = error;
    close_link();
  } else if (error != 0) {
    // If the peer is gone, it was our own header that drew this reset.
    follow_receiver();
    if (!peer_closed_) {
      reset_with(taken_error_ != 0 ? taken_error_ : error);
    }
  }
}

void Stream::tick() {
  cork_.tick();
  pump();
  rndv_.tick();
  if (sender_.on_link() && !moving()) {
    tick_sender();
  }
  mover_.tick();
  closer_.tick();
}

bool Stream::on_kernel() const {
  return link_ == nullptr && !reset_ && !peer_closed_ && sender_.drained() &&
         receiver_.on_anchor_only();
}

bool Stream::may_be_renewed() const {
  return was_attached() && link_ == nullptr && !over() && !shut_for_links() && sender_.drained() &&
         ((needs_link() && receiver_.on_anchor_or_staged()) || mover_.has_waited_for_sign());
}

// An end that the last link has told stands, though no FIN shows it before the next link does.
void Stream::renew_from(Stream& last) {
  is_renewed_ = true;
  read_shut_ = last.read_shut_ || last.receiver_.has_all_bytes();
  receiver_.inherit_from(last.receiver_);
  sender_.withhold_fin(last.peer_needs_link());
  if (last.sender_.finished()) {
    sender_.finish();
  }
}

bool Stream::may_return_to_kernel() const {
  return !reset_ && !peer_closed_ && receiver_.may_reach_anchor();
}

bool Stream::ended_as_anchor_did() {
  return peer_closed_ && !reset_ && receiver_.probe() == 0 && anchor_.unread() == 0 &&
         anchor_has_ended();
}

void Stream::hand_to_kernel() {
  sender_.drain();
  if (read_shut_) {
    anchor_.shut_down(SHUT_RD);
  }
}

// ---- The link's events.

void Stream::on_data(size_t size, ImmData imm) {
  if (reset_ || peer_closed_) [[unlikely]] {
    return;
  }
  const bool was_writable = sender_.writable();
  if (!sender_.take_credit(imm.credit)) [[unlikely]] {
    violated(sender_.goes_back(imm.credit) ? "less credit than it had given before"
                                           : "credit for bytes that were never sent");
    return;
  }
  changes_ |= sender_.writable() && !was_writable ? kWritable : 0;
  if (congested_ || sender_.rndv_pending()) [[unlikely]] {
    pump();
  }
  if (size > 0 && read_shut_ && sender_.finished() && !closer_.closed() && sender_.on_link())
      [[unlikely]] {
    closer_.refuse_data();
    return;
  }
  if (!receiver_.on_data(size, imm.quiet)) [[unlikely]] {
    violated("data that the ring has no room for");
    return;
  }
  if (size > 0) {
    changes_ |= kReadable;
    closer_.on_peer_goes_on();
  } else if (imm.quiet) {
    reset_guard_.review_unread();
  }
}

void Stream::on_tail(uint64_t offset, size_t ring_size) {
  if (offset > receiver_.received() && ring_size != receiver_.capacity()) {
    on_record(record::Switch{.size = ring_size}.frame());
  }
  if (offset > receiver_.received()) {
    on_data(offset - receiver_.received(), ImmData::of(sender_.consumed()));
  }
  // A peer that lives may add to its ring before it notices the link's end.
  receiver_.set_quiet(false);
}

void Stream::on_record(const RecordFrame& frame) {
  if (over() || mover_.ignores(frame.type)) {
    return;
  }
  // Each record goes to the one part that has a handler for it.
  const auto dispatch = [this](const auto& known) {
    return handle_by_first(known, closer_, mover_, rndv_, rings_, buffers_, idle_);
  };
  const char* violation = "an unknown record";
  if (mover_.is_out_of_turn(frame.type)) {
    violation = "another record in the place of a move";
  } else if (const std::optional<Record> record = record_in(frame)) {
    violation = std::visit(dispatch, *record);
  }
  if (violation != nullptr) {
    violated(violation);
  }
}

// A peer that has not proved itself may be anybody, and must not be able to hurt the connection.
// Nor has a link that never carried data put any at risk.
void Stream::violated(const char* what) {
  if (mover_.link_ending()) {
    return;
  }
  violation_ = what;
  if (receiver_.on_link()) {
    abort(ECONNRESET, IBWSD_REASON_LINK_FAILED);
  } else {
    reason_ = IBWSD_REASON_PROOF_FAILED;
    mover_.give_up_proof();
    close_link();
  }
}

}  // namespace ibwsd
