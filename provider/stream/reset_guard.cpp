#include "provider/stream/reset_guard.hpp"

#include "provider/stream/stream.hpp"

namespace ibwsd {

void ResetGuard::tell_anchor() {
  stream_.anchor_.reset_on_close(armed_ || for_unread_);
}

void ResetGuard::review() {
  const Sender& sender = stream_.sender_;
  bool at_risk = sender.owes_anchor() || bytes_elsewhere_;
  if (sender.on_link() && armed_) {
    const Link& link = *stream_.link_;
    const bool arrived = sender.shares_ring()
                             ? link.tail_visible()
                             : !stream_.quiet_due_ && sender.unposted() == 0 && link.acknowledged();
    at_risk = at_risk || !arrived || stream_.moving() || sender.rndv_pending();
  }
  // Bytes that a reset has dropped stay missing.
  set(at_risk || (stream_.reset_ && armed_));
}

// The peer of a shared ring can see for itself how far this end has read.
void ResetGuard::review_unread() {
  const bool has_unread = stream_.receiver_.on_link() && !stream_.sender_.shares_ring() &&
                          !stream_.peer_closed_ && stream_.receiver_.unread_in_ring() > 0;
  if (std::exchange(for_unread_, has_unread) != has_unread) {
    tell_anchor();
  }
}

void ResetGuard::set_bytes_elsewhere(bool any) {
  if (std::exchange(bytes_elsewhere_, any) != any) {
    tell_anchor_length();
    review();
  }
}

// Such bytes have no place in the stream's order, and an end that ignored them would be false.
void ResetGuard::reset_if_written_unseen() {
  if (stream_.sender_.on_link() && stream_.sender_.anchor_has_strays()) {
    stream_.abort(ECONNRESET, IBWSD_REASON_UNSEEN_IO);
  }
}

void ResetGuard::tell_anchor_length() {
  if (Link* link = stream_.link_) {
    const bool believe_reset = stream_.is_shared() || stream_.reset_ ||
                               stream_.closer_.ends_by_reset() || bytes_elsewhere_;
    link->on_anchor_length(believe_reset ? std::nullopt
                                         : std::optional(stream_.sender_.anchor_length()));
  }
}

}  // namespace ibwsd
