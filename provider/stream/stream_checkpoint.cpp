#include "provider/stream/stream_checkpoint.hpp"

namespace ibwsd {

void StreamCheckpoint::fields(auto& codec, LinkState& link) {
  bool has_last_unread = stream_.last_unread_.has_value();
  uint64_t last_unread = stream_.last_unread_.value_or(0);
  codec(link.attached, link.end, stream_.mover_.attachment_, stream_.is_renewed_,
        stream_.read_shut_, stream_.peer_closed_, stream_.reset_, stream_.error_, stream_.reason_,
        stream_.fin_before_reset_, has_last_unread, last_unread);
  if (has_last_unread) {
    stream_.last_unread_ = last_unread;
  }
  stream_.sender_.fields(codec, link.sends);
  stream_.receiver_.fields(codec);
}

bool StreamCheckpoint::save(Encoder& encoder) {
  const Sender& sender = stream_.sender_;
  const std::optional<record::Exiting>& peer_exit = stream_.closer_.peer_exit();
  LinkState link{.attached = stream_.has_link(), .sends = sender.on_link()};
  if (stream_.over()) {
    link.end = Receiver::LinkEnd::kFinal;
  } else if (peer_exit && peer_exit->kind == ExitKind::kExit && !peer_exit->reset) {
    link.end = Receiver::LinkEnd::kExiting;
  }
  fields(encoder, link);
  return encoder.ok() && !(link.attached && stream_.closer_.closed());
}

ByteWindow StreamCheckpoint::window(Window which) const {
  switch (which) {
    case kKept:
      // Bytes that have arrived count too, since the peer's owner may be lost with its ring.
      return stream_.sender_.kept();
    case kUnread:
      // Otherwise the peer still has them, and replays them.
      return stream_.receiver_.unread(stream_.over() || stream_.closer_.peer_exit() ||
                                      stream_.mover_.replay_skips_unread());
    case kBacklog:
      return stream_.sender_.backlog();
    default:
      return stream_.receiver_.staged();
  }
}

void StreamCheckpoint::recover(Decoder& decoder, const Remains& remains) {
  Sender& sender = stream_.sender_;
  Receiver& receiver = stream_.receiver_;
  LinkState link;
  fields(decoder, link);
  const bool got_fin = remains.anchor_ended && (!stream_.has_past() || stream_.anchor_.got_fin());
  // The kernel reports a reset once, perhaps to the last owner. It then looks like a FIN to a read.
  if (remains.anchor_ended && !got_fin && !stream_.reset_) {
    receiver.on_unreported_reset();
    stream_.taken_error_ = ECONNRESET;
  }
  const uint64_t fin = got_fin && remains.anchor_read > 0 ? 1 : 0;
  // The last owner may have armed it, so it is set either way.
  stream_.reset_guard_.set(true);
  sender.recover(std::move(remains.windows[kBacklog].bytes), remains.anchor_sent);
  receiver.recover(std::move(remains.windows[kStaged].bytes), std::move(remains.windows[kUnread]),
                   remains.consumed, remains.anchor_read - fin);
  if (link.attached) {
    stream_.mover_.attachment_ = Mover::Attachment::kEnding;
    stream_.reason_ = IBWSD_REASON_SHARED;
    receiver.on_link_abandoned(link.end);
  }
  if (link.sends) {
    sender.replay_for_last_owner(remains.windows[kKept]);
    receiver.excuse_reset();
  }
  stream_.reset_guard_.review();
}

}  // namespace ibwsd
