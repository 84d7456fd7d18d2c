#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "tools/sim/common/descriptor.hpp"
#include "tools/sim/common/fabric.hpp"

// What a process asks of the manager: the part that the kernel plays for a real device.
// Each request gets one reply, over a SOCK_SEQPACKET socket.
namespace ibwsd::sim {

// Holds KEY:PATH. Any user may reach the socket, since a server may drop its privileges, so the
// key is what keeps strangers out.
inline constexpr const char* kFabricVariable = "IBWSD_SIM_FABRIC";
inline constexpr const char* kHostVariable = "IBWSD_SIM_HOST";
// Added to that PATH, it names the socket of the fabric's ibacm, if there is one.
inline constexpr std::string_view kIbacmSuffix = ".acm";

enum class Operation : uint32_t {
  kJoin,           // payload: the key. Replies with a process handle and the fabric's file.
  kAllocate,       // subject: a Resource; payload: a Charge; with an eventfd for a channel.
                   // Replies with a handle.
  kRelease,        // subject: a Resource; argument: its handle.
  kSignalChannel,  // subject: a channel. Replies with its eventfd, for the next time.
  kOpenCm,         // subject: the host; with the write end of the channel's pipe.
  kCmCommand,      // subject: the pipe's inode; argument: see CmDevice::execute.
  kSendIwarpSyn,   // subject: the host; argument: a TCP port. Fails if the device takes the SYN.
  kSetPort,        // subject: a PortId; argument: 1 for up.
  kSetLoss,        // subject: a PortId; argument: a Loss.
  kChangeDevice,   // subject: one of its ports; argument: a DeviceChange.
  kFailBondOver,   // subject: the PortId that becomes the active one.
  kSetLimit,       // subject: the host; argument: a Limit; payload: a uint64_t amount.
  kSetLineRate,    // argument: megabits a second, or 0 for any number.
  kRestartSm,      // Takes nothing.
  kSetSa,          // argument: 1 for up.
  kSetSaDelay,     // argument: milliseconds.
  kSetCmFault,     // subject: a CmMessageKind; argument: a CmFault; payload: a uint32_t count.
  kStatus,         // Replies with a file of JSON.
};

enum class Resource : uint32_t { kQp, kCq, kReceiveQueue, kMr, kChannel };

// What a QP or a memory region counts against.
struct Charge {
  uint64_t bytes = 0;
  DeviceIndex device = kNoDevice;
  uint32_t padding = 0;
};

enum class Limit : uint8_t { kQps, kMemory };
inline constexpr std::array<std::string_view, 2> kLimitNames{"qps", "memory"};
inline constexpr uint64_t kUnlimited = UINT64_MAX;

inline constexpr std::array<std::string_view, 4> kLossNames{"none", "in", "out", "both"};
enum class DeviceChange : uint8_t { kFatal, kRemove, kAdd };

enum class CmMessageKind : uint8_t { kReq, kRep, kRtu, kRej, kDreq, kDrep };
inline constexpr std::array<std::string_view, 6> kCmMessageNames{"req", "rep",  "rtu",
                                                                 "rej", "dreq", "drep"};
enum class CmFault : uint8_t { kNone, kDrop, kHold, kRefuse };

class Payload {
 public:
  // False if the bytes do not fit.
  bool append(std::span<const std::byte> more) {
    if (more.size() > bytes_.size() - size_) return false;
    if (!more.empty()) std::memcpy(bytes_.data() + size_, more.data(), more.size());
    size_ += static_cast<uint32_t>(more.size());
    return true;
  }
  template <typename T>
  void append_value(const T& value) {
    append(std::as_bytes(std::span(&value, 1)));
  }
  std::span<const std::byte> bytes() const {
    return std::span(bytes_).first(std::min<size_t>(size_, bytes_.size()));
  }

 private:
  uint32_t size_ = 0;
  std::array<std::byte, 1020> bytes_{};
};

// Missing bytes read as zeroes, which is how the kernel takes the commands of an older library.
template <typename T>
T read_value(std::span<const std::byte> bytes) {
  T value{};
  if (!bytes.empty()) std::memcpy(&value, bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

struct Request {
  Operation operation{};
  uint32_t privileged = 0;
  uint64_t subject = 0;
  uint64_t argument = 0;
  Payload payload;
};

struct Reply {
  int32_t error = 0;
  uint32_t handle = 0;
  Payload payload;
};

// These return an errno value, or zero. A closed socket gives ENODEV.
int send_packet(int socket, std::span<const std::byte> packet, int attachment);
int receive_packet(int socket, std::span<std::byte> packet, Descriptor& attachment);

}  // namespace ibwsd::sim
