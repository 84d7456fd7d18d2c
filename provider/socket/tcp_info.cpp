#include "provider/socket/tcp_info.hpp"

#include <netinet/tcp.h>

namespace ibwsd {
namespace {

// A link tells an end or a reset before the anchor does, if the anchor ever will.
std::optional<uint8_t> tcp_state_of(Stream& stream) {
  const bool finished = stream.sender().finished();
  if (stream.was_reset() || (finished && stream.input_ended())) {
    return TCP_CLOSE;
  }
  if (stream.input_ended() && (stream.has_link() || stream.over())) {
    return TCP_CLOSE_WAIT;
  }
  const bool fin_is_elsewhere = stream.sender().on_link() || stream.sender().withholds_fin();
  return finished && fin_is_elsewhere ? std::optional<uint8_t>(TCP_FIN_WAIT2) : std::nullopt;
}

}  // namespace

void TcpInfo::on_stream_stopped(const Stream& stream, Deadline now, Surplus& past) {
  look_at(stream, now);
  past.sent += stream.sender().surplus();
  past.received += stream.receiver().surplus();
  sent_.seen = received_.seen = 0;
}

void TcpInfo::on_stream_resumed(const Stream& stream, Surplus& past) {
  past.sent -= stream.sender().surplus();
  past.received -= stream.receiver().surplus();
  received_.seen = stream.receiver().received();
}

std::optional<KernelAnchor::InfoCorrection> TcpInfo::correction(Stream* stream, Deadline now,
                                                                const Surplus& past) {
  KernelAnchor::InfoCorrection made{.sent = past.sent, .received = past.received};
  if (stream != nullptr && stream->has_past()) {
    // This takes the protocol's bytes off the anchor, where they would count as the program's.
    if (!stream->receiver().on_anchor_only()) {
      stream->available(kMostStaged);
    }
    made.state = tcp_state_of(*stream);
    if (const std::optional<bool> fin = stream->got_fin()) {
      made.anchor_read = stream->receiver().anchor_position();
      made.received += *fin ? 1 : 0;
    }
    look_at(*stream, now);
    made.sent += stream->sender().surplus();
    made.received += stream->receiver().surplus();
    made.unsent = stream->sender().unposted();
  } else if (made.sent == 0 && made.received == 0) {
    return std::nullopt;
  }
  made.since_sent = sent_.last_traffic ? now - *sent_.last_traffic : Duration::max();
  made.since_received = received_.last_traffic ? now - *received_.last_traffic : Duration::max();
  return made;
}

}  // namespace ibwsd
