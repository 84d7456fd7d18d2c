#include "provider/stream/records.hpp"

#include "provider/support/codec.hpp"

namespace ibwsd {
namespace {

void frame_fields(auto& codec, auto& frame) {
  codec(frame.type, frame.flag, frame.key, frame.offset, frame.value, frame.token);
}

constexpr uint64_t kTakeoverBit = uint64_t{1} << 63;

void header_fields(auto& codec, ReplayHeader& header) {
  uint64_t end = header.end | (header.takeover ? kTakeoverBit : 0);
  codec(header.marker, header.secret, header.epoch, header.offset, end);
  header.end = end & ~kTakeoverBit;
  header.takeover = (end & kTakeoverBit) != 0;
}

}  // namespace

std::array<std::byte, RecordFrame::kSize> RecordFrame::encode() const {
  std::array<std::byte, kSize> bytes{};
  Encoder encoder(bytes);
  frame_fields(encoder, *this);
  return bytes;
}

std::optional<RecordFrame> RecordFrame::decode(std::span<const std::byte> bytes) {
  RecordFrame frame;
  Decoder decoder(bytes);
  frame_fields(decoder, frame);
  const bool known = frame.type >= Type::kPropose && frame.type <= Type::kLast;
  return decoder.ok() && known ? std::optional(frame) : std::nullopt;
}

std::optional<Record> record_in(const RecordFrame& frame) {
  using namespace record;
  switch (frame.type) {
    case Type::kPropose:
      return Propose{frame.offset, frame.token,
                     frame.key <= uint32_t(Propose::Sign::kUrgentByteSent)
                         ? Propose::Sign(frame.key)
                         : Propose::Sign::kToken};
    case Type::kExpecting:
      return Expecting{frame.offset};
    case Type::kRing:
      return RingOffer{frame.flag, frame.key, frame.offset, frame.value, frame.token};
    case Type::kOpen:
      return Open{frame.key, frame.offset};
    case Type::kWantRoom:
      return WantRoom{frame.flag, frame.value};
    case Type::kSwitch:
      return Switch{frame.flag, frame.value};
    case Type::kFinish:
      return Finish{frame.offset};
    case Type::kClose:
      return Close{frame.flag, frame.offset, frame.value};
    case Type::kExiting:
      return Exiting{frame.flag,
                     frame.key <= uint32_t(ExitKind::kExec) ? ExitKind(frame.key) : ExitKind::kExec,
                     frame.offset, frame.value};
    case Type::kLeave:
      return Leave{frame.flag, frame.key == 1, frame.offset, frame.value};
    case Type::kOpened:
      return Opened{frame.flag};
    case Type::kMove:
      return Move{frame.offset, frame.value};
    case Type::kIdle:
      return Idle{frame.offset, frame.flag};
    case Type::kRndvHint:
      return RndvHint{frame.value};
    case Type::kRndvRts:
      return RndvRts{frame.key, frame.offset, frame.value};
    case Type::kRndvAck:
      return RndvAck{frame.value};
    case Type::kRndvCancel:
      return RndvCancel{};
    case Type::kProbe:
      return Probe{};
    case Type::kBuffers:
      return Buffers{frame.flag, frame.offset, frame.value, frame.key};
  }
  return std::nullopt;
}

bool ReplayHeader::begins(std::span<const std::byte> bytes, const Token& secret) {
  const size_t size = std::min(bytes.size() - 1, secret.size());
  return (bytes[0] == kMarkers[0] || bytes[0] == kMarkers[1]) &&
         std::ranges::equal(bytes.subspan(1, size), std::span(secret).first(size));
}

std::array<std::byte, ReplayHeader::kSize> ReplayHeader::encode() const {
  std::array<std::byte, kSize> bytes{};
  Encoder encoder(bytes);
  ReplayHeader header = *this;
  header_fields(encoder, header);
  return bytes;
}

ReplayHeader ReplayHeader::decode(std::span<const std::byte, kSize> bytes) {
  ReplayHeader header;
  Decoder decoder(bytes);
  header_fields(decoder, header);
  return header;
}

}  // namespace ibwsd
