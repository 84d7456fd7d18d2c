#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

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

  static ImmData of(uint64_t consumed, bool quiet = false) {
    return {static_cast<uint32_t>(consumed) & kCreditMask, quiet};
  }
  static ImmData unpack(uint32_t bits) { return {bits & kCreditMask, (bits & kQuietBit) != 0}; }
  uint32_t pack() const { return credit | (quiet ? kQuietBit : 0); }
};

enum class Farewell : uint8_t {
  kExit,  // The link's end is the stream's.
  kTakenBack,
  kExec,  // It may fail, so only the anchor's end is the stream's.
};

struct Control {
  enum class Type : uint8_t {
    kPropose = 1,  // offset: where in the anchor my token would go. token: my challenge.
    kExpecting,    // offset: echoed from kPropose.
    kRing,         // offset, key, value: a ring's address, key and size. token: the move secret.
                   // flag: the smaller ring that you want is refused.
    kOpen,         // offset: the anchor's length when the stream left it. key: the epoch.
    kWantRoom,     // value: the ring size that I want. flag: I have been blocked for long.
    kSwitch,       // Later writes go to the ring that you offered last. flag: I decline it.
    kFinish,       // offset: the stream's end.
    kClose,        // offset: the stream's end. value: what I have read. flag: it is a reset.
    kFarewell,     // As kClose, but it holds only if I vanish now. key: a Farewell.
    kLeave,        // offset: the anchor's length. value: where your replay should start.
                   // key 1: for lack of memory. flag: no kOpened has come.
    kOpened,       // I have seen your kOpen; or, with flag, your kOpened.
    kMove,         // First on a later link. offset: what I have read. value: what I have received.
    kIdle,         // offset: what I have read. It wakes a peer that a write's credit would not.
    kRndvHint,     // value: the size of my program's blocking reads.
    kRndvRts,      // offset, key, value: the address, key and size of my stream's next bytes.
    kRndvAck,      // value: how much of your loan my program has read. 0: I decline it.
    kRndvCancel,   // My loan's key is gone.
    kProbe,        // Send me a kIdle.
    kLast = kProbe,
  };
  static constexpr size_t kSize = 38;

  Type type{};
  bool flag = false;
  uint32_t key = 0;
  uint64_t offset = 0;
  uint64_t value = 0;
  Token token{};

  std::array<std::byte, kSize> encode() const;
  static std::optional<Control> decode(std::span<const std::byte> bytes);
};

// Opens the replay on the anchor when a stream comes back to it.
//
// The link may have died before the reader learnt that the stream ever left, and then it would take
// a header for data. So a sender that has no sign of that knowledge replays from offset 0 with no
// header. `marker` differs from the byte at offset 0, and so tells the reader which it got.
struct ReplayHeader {
  static constexpr size_t kSize = 37;
  // The marker and the secret may go ahead of the rest, to find out whether the anchor works.
  static constexpr size_t kFallbackProbeSize = 17;

  static std::byte marker_for(std::byte first_byte, const Token& secret) {
    return first_byte == secret[0] ? ~secret[0] : secret[0];
  }

  std::byte marker{};
  Token secret{};
  uint32_t epoch = 0;
  uint64_t offset = 0;
  uint64_t end = 0;

  std::array<std::byte, kSize> encode() const;
  static ReplayHeader decode(std::span<const std::byte, kSize> bytes);
};

}  // namespace ibwsd
