#pragma once

#include "provider/stream/queued.hpp"
#include "provider/stream/records.hpp"
#include "provider/stream/socket_buffers.hpp"

namespace ibwsd {

class Stream;

// The part of a Stream that exchanges BUFFERS records: the sizes of the socket's buffers, whether
// other processes hold it, and whether it may use its anchor. The sizes of both ends limit how much
// may be unread.
class BufferExchange {
 public:
  explicit BufferExchange(Stream& stream) : stream_(stream) {}

  void set(const SocketBuffers& buffers);
  // The record's content differs from what the peer assumes, or was last told.
  void queue() { record_.queue(); }
  // The last record may have been lost with its link.
  void repeat() { record_.repeat(); }
  // Sends the record if it is due and there is a link.
  void tell();
  // The same, even to a peer that has not been proven, if the record matters to the proof. Either
  // process may be stopped in that, and the other must know by then how the connection goes on.
  void tell_if_urgent();
  // Applies the limits, and tells the peer.
  void follow();
  void on_peer_proven();
  const char* handle(const record::Buffers&);

  // The sizes are known once the stream is offloaded, and the rest once the proof has begun.
  const SocketBuffers& of_peer() const { return peers_; }
  bool peer_is_shared() const { return peer_is_shared_; }
  bool peer_may_use_anchor() const { return peer_may_use_anchor_; }

 private:
  Stream& stream_;
  SocketBuffers own_;
  SocketBuffers peers_;
  Queued record_;
  bool peer_is_shared_ = false;
  bool peer_may_use_anchor_ = true;
};

}  // namespace ibwsd
