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
  // Applies the limits, and tells a peer that has been proven.
  void follow();
  const char* handle(const record::Buffers&);

  // These are known once the stream is offloaded.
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
