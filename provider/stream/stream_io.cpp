// The stream as the program sees it.
#include <sys/socket.h>

#include "provider/stream/stream.hpp"

namespace ibwsd {
namespace {

// Up to this size a ring grows as soon as it fills; past it, only for a reader that has stopped.
constexpr size_t kFreelyGrownRing = 1 << 20;

constexpr int kLongestWaking = 5;

// How long a reader may be stopped before a ring that cannot grow sends the stream to the kernel.
// Few programs count on more room than a large ring has, and many have a reader that pauses.
int ticks_before_urgent(size_t capacity) {
  return capacity < kFreelyGrownRing ? 50 : 500;
}

}  // namespace

IoResult Stream::write(IoCursor& from, int flags, bool gather) {
  if (sender_.on_link() && !sender_.finished()) [[likely]] {
    return write_to_link(from, gather);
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
    from.skip(from.remaining());
    review_reset_guard();
  }
  return static_cast<IoResult>(size);
}

IoResult Stream::write_to_link(IoCursor& from, bool gather) {
  IoResult total = 0;
  if (!gather && write_inline(from.contiguous())) {
    total = static_cast<IoResult>(from.remaining());
    from.skip(total);
  }
  while (from.remaining() > 0 && sender_.room() > 0) {
    const size_t accepted = sender_.accept(from);
    if (accepted == 0) [[unlikely]] {
      return -EFAULT;
    }
    total += static_cast<IoResult>(accepted);
    if (!gather) {
      pump();
    }
    on_written();
  }
  if (!sender_.writable()) [[unlikely]] {
    pump();
    if (sender_.capacity() < kFreelyGrownRing && !moving()) {
      grow(std::min(sender_.capacity() + from.remaining(), kFreelyGrownRing));
    }
  }
  return total > 0 || from.remaining() == 0 ? total : -EAGAIN;
}

void Stream::grow(size_t wanted) {
  if (sender_.resizing() || growth_refused_) {
    return;
  }
  growth_refused_ = !sender_.ask_for_room(wanted, false);
  // A program may count on room for a modest write, which a ring that has shrunk lacks.
  if (sender_.resizing() && sender_.capacity() < link_->first_ring_size()) {
    waking_ticks_ = kLongestWaking;
  }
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
    reset_with(error_after_peers_end());
    return static_cast<IoResult>(taken);
  }
  if (holds_sends() || replay_hold_ticks_ > 0) {
    return -EAGAIN;
  }
  const IoResult sent = sender_.write_to_anchor(from, flags);
  review_reset_guard();
  if (sent > 0) {
    // As in Proof::on_propose().
    if (receiver_.expecting()) {
      sender_.push();
    }
    tell_anchor_length();
  }
  if (sent < 0 && sent != -EAGAIN && sent != -EFAULT) {
    on_anchor_error(static_cast<int>(-sent));
    reset_with(0);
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
  if (receiver_.consumed() - credit_sent_ >= receiver_.capacity() / 4) [[unlikely]] {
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
  if (!receiver_.on_link()) {
    events |= anchor_.events() & POLLPRI;
  }
  if (input_shut) {
    events |= kReadable | POLLRDHUP | (output_shut ? POLLHUP : 0);
  }
  if (output_shut || peer_closed_) {
    events |= kWritable;
  } else if (sender_.on_link()) {
    events |= sender_.writable() ? kWritable : 0;
  } else if (!blocks_sends() && sender_.drained()) {
    events |= anchor_.events() & (kWritable | POLLERR | POLLHUP);
  }
  return events;
}

int Stream::shut_down(int how) {
  // A reset on the anchor is found only behind the unread bytes.
  if (link_ == nullptr && !closed_ && !peer_closed_ && (anchor_.events() & POLLERR) != 0) {
    return ENOTCONN;
  }
  if (how != SHUT_RD) {
    reset_if_written_unseen();
  }
  const bool was_over = reset_ || (sender_.finished() && receiver_.ended());
  read_shut_ = read_shut_ || how != SHUT_WR;
  changes_ = kAnyEvent;
  if (how != SHUT_RD && !sender_.finished()) {
    sender_.finish();
    finish_.due = sender_.on_link();
    if (!sender_.on_link()) {
      leave(IBWSD_REASON_CLOSING, false);
      drain_anchor();
    }
    pump();
  }
  if (read_shut_ && sender_.finished() && !last_unread_ && !closed_ && !on_kernel()) {
    last_unread_ = receiver_.available(2 * kLargestRing);
  }
  return was_over ? ENOTCONN : 0;
}

void Stream::pump() {
  if (link_ == nullptr || moving()) {
    return;
  }
  if (sender_.rndv_pending()) [[unlikely]] {
    sender_.accept_cancelled_bytes();
    changes_ |= sender_.rndv_pending() ? 0 : kWritable;
  }
  if (sender_.unposted() > 0 && sender_.post(ImmData::of(receiver_.consumed()))) {
    credit_sent_ = receiver_.consumed();
  }
  congested_ = sender_.unposted() > 0 || sender_.rndv_pending();
  const uint64_t credit = receiver_.consumed() - credit_sent_;
  if (credit > 0 && credit >= receiver_.capacity() / 4) [[unlikely]] {
    congested_ = !send_credit(false) || congested_;
  }
  if (finish_.due || close_.due || farewell_.due || leaving()) [[unlikely]] {
    pump_records();
  }
  if (!quiet_due_ && reset_guard_.armed()) [[unlikely]] {
    review_reset_guard();
  }
}

bool Stream::send_credit(bool quiet) {
  const bool sent = link_->write({}, 0, {}, 0, ImmData::of(receiver_.consumed(), quiet));
  credit_sent_ = sent ? receiver_.consumed() : credit_sent_;
  return sent;
}

bool Stream::rest() {
  input_ignored_ = receiver_.consumed() < std::exchange(received_at_rest_, receiver_.received());
  // Data wakes nobody in a process that does not wait for it through the library, but this does.
  if (sender_.consumed() < std::exchange(written_at_rest_, sender_.written())) {
    probe_peer();
  }
  was_busy_ = std::exchange(traffic_at_rest_, traffic()) != traffic();
  if (was_busy_ || !offloaded()) {
    return was_busy_;
  }
  const bool settled = !moving() && !leaving() && !link_closing_ && !closed_;
  // The peer shrinks only a ring that it knows to be empty.
  if (settled && credit_sent_ != receiver_.consumed()) {
    credit_sent_ = receiver_.consumed();
    link_->send({.type = Control::Type::kIdle, .offset = credit_sent_});
  }
  if (may_shrink()) {
    written_at_shrink_ = sender_.written();
    if (settled && !sender_.resizing()) {
      growth_refused_ = false;
      sender_.rest();
    }
  }
  return false;
}

void Stream::probe_peer() {
  if (carries_records() && !link_->backed_up()) {
    link_->send({.type = Control::Type::kProbe});
  }
}

void Stream::tick_sender() {
  const bool idle = std::exchange(written_at_tick_, sender_.written()) == sender_.written();
  const bool unread = std::exchange(consumed_at_tick_, sender_.consumed()) == sender_.consumed();
  if (quiet_due_ && idle && !congested_ && send_credit(true)) {
    quiet_due_ = false;
  }

  const bool stalled = unread && !sender_.writable() && sender_.capacity() < kLargestRing;
  stalled_ticks_ = stalled ? stalled_ticks_ + 1 : 0;
  if (stalled_ticks_ == 1) {
    grow(0);
  } else if (stalled_ticks_ == ticks_before_urgent(sender_.capacity()) &&
             !sender_.ask_for_room(0, true)) {
    // The program may rely on that much room, which the kernel would give it.
    leave(IBWSD_REASON_NO_RESOURCES, false);
  }
}

bool Stream::needs_tick() const {
  if (sender_.on_link() && !moving()) {
    if (quiet_due_ && !(congested_ && written_at_tick_ == sender_.written())) [[likely]] {
      return true;
    }
    // The acknowledgement that disarms it raises no event.
    if (reset_guard_.armed() && !congested_ && !link_closing_) {
      return true;
    }
    if (!sender_.writable() && sender_.capacity() < kLargestRing &&
        stalled_ticks_ < ticks_before_urgent(sender_.capacity())) {
      return true;
    }
  }
  // No event tells when the anchor's last bytes are acknowledged.
  const bool awaits_anchor = closed_ && (sender_.drained() || sender_.on_link());
  return link_ticks_left_ > 0 || waking_ticks_ > 0 || in_doubt() || awaits_anchor || holds_rts() ||
         replay_hold_ticks_ > 0 || (proof_ && proof_->needs_tick());
}

}  // namespace ibwsd
