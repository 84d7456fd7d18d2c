#pragma once

#include "provider/stream/records.hpp"

namespace ibwsd {

class Stream;

// The part of a Stream that agrees with the peer on rings of another size.
class RingExchange {
 public:
  explicit RingExchange(Stream& stream) : stream_(stream) {}

  // Each handler gives what the peer did wrong, or null.
  const char* handle(const record::RingOffer&);
  const char* handle(const record::WantRoom&);
  const char* handle(const record::Switch&);
  // For a sender on its link.
  void tick();

 private:
  Stream& stream_;
};

}  // namespace ibwsd
