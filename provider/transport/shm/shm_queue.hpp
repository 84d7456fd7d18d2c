#pragma once

#include <array>
#include <atomic>

#include "provider/runtime/event_source.hpp"
#include "provider/stream/records.hpp"

namespace ibwsd {

// What one link tells its other end.
struct ShmEvent {
  enum class Kind : uint8_t { kData, kRecord, kClosed };

  uint32_t link = 0;
  uint32_t size = 0;
  uint32_t imm = 0;
  Kind kind{};
  std::array<std::byte, RecordFrame::kSize> record;
};

// The events from one process to another, in memory that both can write. Neither trusts a word of
// it: each keeps its own position, and an event is copied out before it is looked at.
struct ShmQueue {
  static constexpr uint32_t kDepth = 512;

  // One cache line, so that the reader polls the very line that brings the event.
  struct alignas(64) Entry {
    std::atomic<uint32_t> number;  // Counts from 1, and is written last.
    ShmEvent event;
  };

  // Processors fetch lines in pairs.
  alignas(128) std::atomic<uint32_t> taken;
  alignas(128) std::atomic<Armed> armed;
  std::atomic<uint32_t> writer_waits;
  // The reader's WakeSockets on which a thread sleeps. The writer clears those that it wakes.
  std::atomic<WakeMask> sleepers;
  alignas(128) std::array<Entry, kDepth> entries;
};

}  // namespace ibwsd
