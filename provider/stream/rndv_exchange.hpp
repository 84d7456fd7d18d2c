#pragma once

#include "provider/stream/rendezvous.hpp"

namespace ibwsd {

class Stream;

// The part of a Stream that exchanges rendezvous with the peer, and keeps them in order with the
// bytes of the rings.
class RndvExchange {
 public:
  explicit RndvExchange(Stream& stream) : stream_(stream) {}

  // A blocking send or read that gets true from these two waits until `transfer` is over.
  // The second is for a read that has found nothing, and declines a rendezvous that it cannot take.
  bool send(std::span<const std::byte> bytes, Transfer& transfer);
  bool receive(std::span<std::byte> into, Transfer& transfer);
  // These end the sender's wait and the reader's. If the bytes are being fetched just then, the
  // link fails.
  void cancel_send();
  void stop_receive() { reader_.give_up(); }
  void send_hint(size_t size);
  bool holds_rts() const { return reader_.holds_rts(); }
  bool is_fetching() const { return reader_.fetching() > 0; }
  // For a call that cannot read by RDMA.
  void decline_rts();

  void on_fetched();
  // Each handler gives what the peer did wrong, or null.
  const char* handle(const record::RndvHint&);
  const char* handle(const record::RndvRts&);
  const char* handle(const record::RndvAck&);
  const char* handle(const record::RndvCancel&);
  void tick();

  // For a link that has stopped. The first is true if there was a send, and its bytes are copied.
  bool cancel_or_abort();
  void forget_receive() { reader_.reset(); }

 private:
  Stream& stream_;
  RndvReceiver reader_;
};

}  // namespace ibwsd
