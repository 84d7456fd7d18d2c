#pragma once

#include "provider/socket/short_flow_filter.hpp"
#include "provider/stream/io_cursor.hpp"

namespace ibwsd {

enum class Direction { kSend, kReceive };

// What the program has moved through the anchor with no stream in between, as the library saw it.
struct KernelTraffic {
  void count(Direction direction, IoResult moved) {
    if (moved > 0) {
      (direction == Direction::kSend ? sent : read) += moved;
      ++messages;
    }
  }
  int64_t worth() const { return worth_of(messages, sent + read); }
  // Whether the next message is one of those that look whether a link has been earned.
  bool look_is_due() const {
    constexpr uint64_t kMessagesPerLook = 16;
    return (messages + 1) % kMessagesPerLook == 0;
  }

  uint64_t sent = 0;
  uint64_t read = 0;
  uint64_t messages = 0;
  // The number of the last to try a read, or to connect a client or start its set-up.
  uint32_t thread = 0;
};

}  // namespace ibwsd
