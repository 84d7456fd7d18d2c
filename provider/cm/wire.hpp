#pragma once

#include <optional>
#include <span>
#include <vector>

#include "provider/fabric/path.hpp"
#include "provider/stream/records.hpp"
#include "provider/support/result.hpp"

// The private data of the connection manager's messages. docs/protocol.md gives the layouts.
namespace ibwsd {

inline constexpr uint8_t kWireVersion = 1;

struct Request {
  enum class Failover : uint8_t {
    kOff,
    kNoPath,    // APM is on, but there is no second port.
    kPortOnly,  // `alternate` has the client's other port; the server must find the path.
    kOffered,   // `alternate` is a whole path, to the port that the client guessed.
  };

  uint16_t client_port = 0;
  uint16_t server_port = 0;
  uint8_t mtu = 0;
  Failover failover = Failover::kOff;
  Path alternate;  // As the client sees it.
};

struct Reply {
  enum class Failover : uint8_t { kOff, kNoPath, kAccepted };

  Token challenge{};
  uint8_t mtu = 0;
  Failover failover = Failover::kOff;
  Path alternate;  // As the server sees it. Its own GUID is there even if failover is refused.
};

struct Rejection {
  enum class Cause : uint8_t {
    kDeclined,   // For good; `detail` is an ibwsd_reason.
    kVersion,    // `detail` is the version that the server speaks.
    kDuplicate,  // Another request for the connection is in set-up.
    kStale,      // The connection has a link already.
    kFull,       // The door's queue is.
    kRedirect,   // `detail` is the RDMA port of the process that holds the connection.
  };

  Cause cause = Cause::kDeclined;
  uint16_t detail = 0;
};

std::vector<std::byte> encode(const Request& request);
std::vector<std::byte> encode(const Reply& reply);
std::vector<std::byte> encode(const Rejection& rejection);

// The error's code is ENOMSG if the bytes are not ibwsd's at all, EPROTONOSUPPORT if they are
// another version's, and EBADMSG if a field is out of range.
Result<Request> decode_request(std::span<const std::byte> bytes);
Result<Reply> decode_reply(std::span<const std::byte> bytes);
Result<Rejection> decode_rejection(std::span<const std::byte> bytes);

}  // namespace ibwsd
