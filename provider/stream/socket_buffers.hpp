#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "provider/stream/ring.hpp"

namespace ibwsd {

// The sizes that Linux would let one socket's buffers reach. The defaults are Linux's.
struct SocketBuffers {
  bool operator==(const SocketBuffers&) const = default;

  uint64_t send = 4 << 20;
  uint64_t receive = 128 << 10;
};

// How many bytes a writer may have sent that its reader has not read.
inline size_t most_unread(const SocketBuffers& writer, const SocketBuffers& reader) {
  // However small its buffers are, Linux queues a segment at each end.
  constexpr uint64_t kLeast = 32 << 10;
  const uint64_t sum = std::min<uint64_t>(writer.send, kLargestRing) +
                       std::min<uint64_t>(reader.receive, kLargestRing);
  const size_t size = std::clamp<uint64_t>(sum, kLeast, kLargestRing);
  // Linux spends a part of each buffer on overhead, so a little more is worth no larger ring.
  const size_t round = std::bit_floor(size);
  return size - round <= round / 16 ? round : size;
}

}  // namespace ibwsd
