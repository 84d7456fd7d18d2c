#pragma once

#include <optional>

#include "provider/stream/stream.hpp"
#include "provider/support/clock.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {

// Keeps what the anchor's TCP_INFO lacks because links have carried the connection.
//
// The data path reads no clock, so traffic is dated when it is first seen here. That is within the
// stream's rest period.
class TcpInfo {
 public:
  // What the streams that have ended add to the kernel's counts; see Sender::surplus(). It belongs
  // to the socket, and so passes from holder to holder.
  struct Surplus {
    int64_t sent = 0;
    int64_t received = 0;
  };

  void look_at(const Stream& stream, Deadline now) {
    sent_.look_at(stream.sender().written(), now);
    received_.look_at(stream.receiver().received(), now);
  }
  void on_stream_stopped(const Stream& stream, Deadline now, Surplus& past);
  // The stream has been spilled by another process, which has counted its bytes so far.
  void on_stream_resumed(const Stream& stream, Surplus& past);
  // Empty if the kernel's answer is right as it is.
  std::optional<KernelAnchor::InfoCorrection> correction(Stream* stream, Deadline now,
                                                         const Surplus& past);

 private:
  struct Direction {
    void look_at(uint64_t offset, Deadline now) {
      last_traffic = offset > seen ? now : last_traffic;
      seen = offset;
    }

    uint64_t seen = 0;
    std::optional<Deadline> last_traffic;
  };

  Direction sent_;
  Direction received_;
};

}  // namespace ibwsd
