#pragma once

#include <cstdint>

#include "provider/stream/records.hpp"

namespace ibwsd {

class Stream;

// The part of a Stream that looks at its traffic once in each rest period. It has an idle stream's
// rings shrink, and asks after a peer that does not read.
class IdleMonitor {
 public:
  explicit IdleMonitor(Stream& stream) : stream_(stream) {}

  // Call every Stream::kRestPeriod while Stream::needs_rest(). True if bytes moved in this one.
  bool rest();
  // Bytes moved in the last period, or have since.
  bool is_busy(uint64_t traffic) const { return was_busy_ || traffic != traffic_at_rest_; }
  // Bytes that had come by the last rest() but one were still unread at the last.
  bool input_ignored() const { return input_ignored_; }
  // Asks how far the peer's program has read.
  void probe_peer();
  const char* handle(const record::Probe&);

 private:
  void send_idle();

  Stream& stream_;
  uint64_t traffic_at_rest_ = UINT64_MAX;
  uint64_t written_at_rest_ = 0;
  uint64_t received_at_rest_ = 0;
  bool was_busy_ = false;
  bool input_ignored_ = false;
};

}  // namespace ibwsd
