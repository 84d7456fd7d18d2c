#pragma once

#include <optional>

#include "provider/stream/stream.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {

// Keeps what the anchor's TCP_INFO lacks because links have carried the connection.
//
// The data path reads no clock, so traffic is dated when it is first seen here. That is within the
// stream's rest period.
class TcpInfo {
 public:
  void look_at(const Stream& stream, Deadline now) {
    sent_.look_at(stream.sender().written(), now);
    received_.look_at(stream.receiver().received(), now);
  }
  void on_stream_stopped(const Stream& stream, Deadline now);
  // The stream has come from another process, which has counted its bytes so far.
  void on_stream_resumed(const Stream& stream);
  // Empty if the kernel's answer is right as it is.
  std::optional<KernelAnchor::InfoCorrection> correction(Stream* stream, Deadline now);

 private:
  struct Direction {
    void look_at(uint64_t offset, Deadline now) {
      last_traffic = offset > seen ? now : last_traffic;
      seen = offset;
    }
    int64_t surplus = 0;  // Of the streams that have ended; see Sender::surplus().
    uint64_t seen = 0;
    std::optional<Deadline> last_traffic;
  };

  Direction sent_;
  Direction received_;
};

}  // namespace ibwsd
