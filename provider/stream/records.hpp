#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

// What the two ends of a stream say to each other. docs/protocol.md describes each record.
namespace ibwsd {

using Token = std::array<std::byte, 16>;

// The 32 bits that ride on every write into a ring, empty ones included.
struct ImmData {
  static constexpr uint32_t kCreditMask = (1U << 30) - 1;
  static constexpr uint32_t kQuietBit = 1U << 30;

  // The low bits of the offset up to which the writer's program has read the other direction.
  uint32_t credit = 0;
  // Everything that the writer has accepted from its program precedes this write.
  bool quiet = false;
  // The write wakes the peer as a record does. This is not among the bits.
  bool solicited = false;

  static ImmData of(uint64_t consumed, bool quiet = false) {
    return {static_cast<uint32_t>(consumed) & kCreditMask, quiet};
  }
  static ImmData unpack(uint32_t bits) { return {bits & kCreditMask, (bits & kQuietBit) != 0}; }
  uint32_t pack() const { return credit | (quiet ? kQuietBit : 0); }
};

enum class ExitKind : uint8_t {
  kExit,  // The link's end is the stream's.
  kCancelled,
  kExec,  // It may fail, so only the anchor's end is the stream's.
};

// A record as it crosses a link: each kind uses some of the same five fields.
struct RecordFrame {
  enum class Type : uint8_t {
    kPropose = 1,
    kExpecting,
    kRing,
    kOpen,
    kWantRoom,
    kSwitch,
    kFinish,
    kClose,
    kExiting,
    kLeave,
    kOpened,
    kMove,
    kIdle,
    kRndvHint,
    kRndvRts,
    kRndvAck,
    kRndvCancel,
    kProbe,
    kBuffers,
    kLast = kBuffers
  };
  static constexpr size_t kSize = 38;

  Type type{};
  bool flag = false;
  uint32_t key = 0;
  uint64_t offset = 0;
  uint64_t value = 0;
  Token token{};

  std::array<std::byte, kSize> encode() const;
  static std::optional<RecordFrame> decode(std::span<const std::byte> bytes);
};

namespace record {

using Type = RecordFrame::Type;

// Where in the anchor my sign would go, and what your token must answer.
struct Propose {
  enum class Sign : uint8_t {
    kToken,
    kUrgentByte,
    kEarlierUrgentByte,  // I sent it for an earlier link, and send no other.
    kUrgentByteSent,     // I have just sent it at the offset, and this needs no answer.
  };

  RecordFrame frame() const {
    return {.type = Type::kPropose, .key = uint32_t(sign), .offset = offset, .token = challenge};
  }
  uint64_t offset;
  Token challenge;
  Sign sign;
};
// I have all that precedes the offset of your Propose, and will look for your sign there.
struct Expecting {
  RecordFrame frame() const { return {.type = Type::kExpecting, .offset = offset}; }
  uint64_t offset;
};
// A ring for you to write into.
struct RingOffer {
  RecordFrame frame() const {
    return {.type = Type::kRing,
            .flag = refused,
            .key = key,
            .offset = address,
            .value = size,
            .token = move_secret};
  }
  bool refused;  // There is none: you keep your present ring.
  uint32_t key;
  uint64_t address;
  uint64_t size;
  Token move_secret;
};
// My direction has left the anchor.
struct Open {
  RecordFrame frame() const { return {.type = Type::kOpen, .key = epoch, .offset = anchor_length}; }
  uint32_t epoch;
  uint64_t anchor_length;
};
// Offer me a ring of this size.
struct WantRoom {
  RecordFrame frame() const { return {.type = Type::kWantRoom, .flag = urgent, .value = size}; }
  bool urgent;  // I have been blocked for long.
  uint64_t size;
};
// Later writes go to the ring that you offered last.
struct Switch {
  RecordFrame frame() const { return {.type = Type::kSwitch, .flag = declined, .value = size}; }

  bool declined;
  uint64_t size;  // On a link that shares its rings, where none is offered: the ring's size.
};
// My program has shut its sending down.
struct Finish {
  RecordFrame frame() const { return {.type = Type::kFinish, .offset = end}; }
  uint64_t end;
};
// My program has closed the socket.
struct Close {
  RecordFrame frame() const {
    return {.type = Type::kClose, .flag = reset, .offset = end, .value = consumed};
  }
  bool reset;
  uint64_t end;
  uint64_t consumed;
};
// As Close, but it holds only if I vanish now.
struct Exiting {
  RecordFrame frame() const {
    return {.type = Type::kExiting,
            .flag = reset,
            .key = uint32_t(kind),
            .offset = end,
            .value = consumed};
  }
  bool reset;
  ExitKind kind;
  uint64_t end;
  uint64_t consumed;
};
// Both directions go back to the anchor.
struct Leave {
  RecordFrame frame() const {
    return {.type = Type::kLeave,
            .flag = unconfirmed,
            .key = lacks_memory,
            .offset = anchor_length,
            .value = replay_from};
  }
  bool unconfirmed;  // No Opened has come from you.
  bool lacks_memory;
  uint64_t anchor_length;
  uint64_t replay_from;
};
// I have seen your Open.
struct Opened {
  RecordFrame frame() const { return {.type = Type::kOpened, .flag = echo}; }
  bool echo;  // I have seen your Opened.
};
// The first record on a later link.
struct Move {
  RecordFrame frame() const { return {.type = Type::kMove, .offset = consumed, .value = received}; }
  uint64_t consumed;
  uint64_t received;
};
// Credit that wakes you, as a write's would not.
struct Idle {
  RecordFrame frame() const {
    return {.type = Type::kIdle, .flag = answers_end, .offset = consumed};
  }

  uint64_t consumed;
  bool answers_end;  // I have had your Close or your Exiting.
};
// The size of my program's blocking reads.
struct RndvHint {
  RecordFrame frame() const { return {.type = Type::kRndvHint, .value = size}; }
  uint64_t size;
};
// Ready to send: my stream's next bytes are here, for you to read by RDMA.
struct RndvRts {
  RecordFrame frame() const {
    return {.type = Type::kRndvRts, .key = key, .offset = address, .value = size};
  }
  uint32_t key;
  uint64_t address;
  uint64_t size;
};
// My program has read this much of your RndvRts. With 0 I decline it.
struct RndvAck {
  RecordFrame frame() const { return {.type = Type::kRndvAck, .value = size}; }
  uint64_t size;
};
// The key of my RndvRts is no longer valid.
struct RndvCancel {
  RecordFrame frame() const { return {.type = Type::kRndvCancel}; }
};
// Send me an Idle.
struct Probe {
  RecordFrame frame() const { return {.type = Type::kProbe}; }
};

// The sizes of my socket's buffers, and whether other processes may hold it.
struct Buffers {
  RecordFrame frame() const {
    return {.type = Type::kBuffers,
            .flag = shared,
            .key = links_only,
            .offset = send,
            .value = receive};
  }

  bool shared;
  uint64_t send;
  uint64_t receive;
  uint32_t links_only = 0;
};

}  // namespace record

using Record = std::variant<record::Propose, record::Expecting, record::RingOffer, record::Open,
                            record::WantRoom, record::Switch, record::Finish, record::Close,
                            record::Exiting, record::Leave, record::Opened, record::Move,
                            record::Idle, record::RndvHint, record::RndvRts, record::RndvAck,
                            record::RndvCancel, record::Probe, record::Buffers>;
// Empty for an unknown type.
std::optional<Record> record_in(const RecordFrame& frame);

// Opens the replay on the anchor when a stream comes back to it.
//
// The link may have died before the reader learnt that the stream ever left, and then it would take
// a header for data. So a sender that has no sign of that knowledge replays from offset 0 with no
// header. `marker` differs from the byte at offset 0, and so tells the reader which it got.
struct ReplayHeader {
  static constexpr size_t kSize = 37;
  // The marker and the secret may go ahead of the rest, to find out whether the anchor works.
  static constexpr size_t kFallbackProbeSize = 17;
  // No program writes those bytes by chance.
  static constexpr size_t kSureMatch = kFallbackProbeSize;

  // UTF-8 has neither of them, so such text is never held back as the start of a header.
  static constexpr std::array kMarkers{std::byte{0xf8}, std::byte{0xfb}};

  static std::byte marker_for(std::byte first_byte) {
    return kMarkers[first_byte == kMarkers[0] ? 1 : 0];
  }
  // Whether `bytes`, of which there is at least one, may be the start of a header with this secret.
  static bool begins(std::span<const std::byte> bytes, const Token& secret);

  std::byte marker{};
  Token secret{};
  uint32_t epoch = 0;
  uint64_t offset = 0;
  uint64_t end = 0;
  // It is from a holder that goes on from a checkpoint. The last owner may have sent bytes past
  // `end`, and what follows the replay follows whatever the reader has.
  bool takeover = false;

  std::array<std::byte, kSize> encode() const;
  static ReplayHeader decode(std::span<const std::byte, kSize> bytes);
};

}  // namespace ibwsd
