#pragma once

#include <rdma/rdma_cma.h>

#include <optional>
#include <span>
#include <vector>

#include "provider/transport/rdma/path/path.hpp"
#include "provider/transport/wire.hpp"

// What set-up says, mostly in the connection manager's private data. docs/protocol.md gives the
// layouts.
namespace ibwsd {

// Linux takes the start of any REQ's private data for an IP header unless these bytes are zero. It
// adds that header itself, except between native InfiniBand addresses.
inline constexpr size_t kNativePrefixSize = 2;

// A CM listener is in RDMA_PS_TCP, and its standby listener has the same port number in this one.
inline constexpr rdma_port_space kStandbyPortSpace = RDMA_PS_IB;

constexpr bool is_mtu(uint8_t code) {
  return code >= 1 && code <= 5;
}

struct Request {
  enum class Failover : uint8_t {
    kOff,
    kNoPath,    // APM is on, but there is no second port.
    kPortOnly,  // `alternate` has the client's other port; the server must find the path.
    kOffered,   // `alternate` is a whole path, to the port that the client guessed.
  };

  void fields(auto& codec) {
    codec(client_port, server_port, mtu, failover);
    alternate_fields(codec, alternate);
    codec(spare, tos, nonce, mac);
  }
  bool in_range() const { return is_mtu(mtu) && failover <= Failover::kOffered; }

  uint16_t client_port = 0;
  uint16_t server_port = 0;
  uint8_t mtu = 0;
  Failover failover = Failover::kOff;
  Path alternate;      // As the client sees it.
  bool spare = false;  // For a group that has a queue pair already.
  uint8_t tos = 0;
  std::array<std::byte, 3> nonce{};
  Token mac{};  // At a CM listener, from the shared key; at a rail listener, the receiver's join
                // token.
};

struct Reply {
  enum class Failover : uint8_t { kOff, kNoPath, kAccepted };

  void fields(auto& codec) {
    codec(mtu, failover);
    alternate_fields(codec, alternate);
    codec(mac);
  }
  bool in_range() const { return is_mtu(mtu) && failover <= Failover::kAccepted; }

  uint8_t mtu = 0;
  Failover failover = Failover::kOff;
  Path alternate;  // As the server sees it. Its own GUID is there even if failover is refused.
  Token mac{};     // As in the request.
};

struct Rejection {
  enum class Cause : uint8_t {
    kDeclined,    // For good; `detail` is an ibwsd_reason.
    kVersion,     // `detail` is the version that the server speaks.
    kDuplicate,   // Another request for the connection is in set-up.
    kStale,       // The connection has a link already.
    kFull,        // The CM listener's queue is.
    kRedirect,    // `detail` is the RDMA port of the process that holds the connection.
    kElsewhere,   // This process has neither the connection nor the CM listener.
    kOtherClass,  // The request has no traffic class, and `detail` is the one that the server
                  // wants.
  };

  void fields(auto& codec) { codec(cause, detail); }
  bool in_range() const { return cause <= Cause::kOtherClass; }
  // As the value of a REFUSED message.
  uint32_t pack() const { return uint32_t{static_cast<uint8_t>(cause)} << 16 | detail; }
  static Rejection unpack(uint32_t bits) {
    return {static_cast<Cause>(bits >> 16), static_cast<uint16_t>(bits)};
  }

  Cause cause = Cause::kDeclined;
  uint16_t detail = 0;
};

// Where a container's InfiniBand rail is to be asked, in the place of its GID.
struct IpoibAddress {
  Gid address;
  uint16_t port = 0;  // 0 if there is no such address.
};

// One of the sender's rails, and how to ask for a link there. It goes only to a proven peer.
struct RailMessage {
  static constexpr uint8_t kType = 0x90;
  static constexpr size_t kSize = 55;
  static constexpr size_t kMostRails = 4;

  uint8_t index = 0;
  bool up = false;
  Gid address;
  uint16_t port = 0;  // The rail listener's.
  Token join_token{};
  IpoibAddress ipoib;

  std::array<std::byte, kSize> encode() const;
  static std::optional<RailMessage> decode(std::span<const std::byte> bytes);
};

}  // namespace ibwsd
