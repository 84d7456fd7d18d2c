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
  if (stream.input_ended()) {
    return TCP_CLOSE_WAIT;
  }
  return finished && stream.sender().on_link() ? std::optional<uint8_t>(TCP_FIN_WAIT2)
                                               : std::nullopt;
}

}  // namespace

void TcpInfo::on_stream_stopped(const Stream& stream, Deadline now) {
  look_at(stream, now);
  sent_.surplus += stream.sender().surplus();
  received_.surplus += stream.receiver().surplus();
  sent_.seen = received_.seen = 0;
}

void TcpInfo::on_stream_resumed(const Stream& stream) {
  received_.surplus -= stream.receiver().surplus();
  received_.seen = stream.receiver().received();
}

std::optional<KernelAnchor::InfoCorrection> TcpInfo::correction(Stream* stream, Deadline now) {
  KernelAnchor::InfoCorrection made{.sent = sent_.surplus, .received = received_.surplus};
  if (stream != nullptr && stream->was_attached()) {
    made.state = tcp_state_of(*stream);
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
