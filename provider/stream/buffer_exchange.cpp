#include "provider/stream/buffer_exchange.hpp"

#include "provider/stream/stream.hpp"

namespace ibwsd {

void BufferExchange::set(const SocketBuffers& buffers) {
  if (std::exchange(own_, buffers) != buffers) {
    queue();
    follow();
  }
}

const char* BufferExchange::handle(const record::Buffers& buffers) {
  peers_ = {buffers.send, buffers.receive};
  peer_is_shared_ = buffers.shared;
  peer_may_use_anchor_ = buffers.links_only == 0;
  follow();
  return nullptr;
}

void BufferExchange::follow() {
  stream_.sender_.set_limit(most_unread(own_, peers_));
  stream_.receiver_.set_limit(most_unread(peers_, own_));
  stream_.changes_ |= kWritable;
  stream_.receiver_.capacity() > 0 ? tell() : tell_if_urgent();
  stream_.pump();
}

// The next holder must know of such a peer before the peer can send on the link.
void BufferExchange::on_peer_proven() {
  if (!peer_may_use_anchor_ && !stream_.closer_.closed() && !stream_.anchor_has_ended()) {
    stream_.sender_.withhold_fin(true);
    stream_.anchor_.commit();
  }
  tell();
}

void BufferExchange::tell_if_urgent() {
  if (stream_.is_shared() || !stream_.may_use_anchor()) {
    tell();
  }
}

void BufferExchange::tell() {
  if (stream_.has_link() && !stream_.moving() && record_.take_turn()) {
    stream_.link_->send_record(record::Buffers{stream_.is_shared(), own_.send, own_.receive,
                                               stream_.may_use_anchor() ? 0U : 1U});
  }
}

}  // namespace ibwsd
